#include "ib_pmd/scout.hpp"

#include "base/errors.hpp"

namespace railyard::ib {

Result<Scout> Scout::create(std::shared_ptr<verbs::Device> device) {
  auto pair = QueuePair::create_alone(std::move(device));
  if (!pair) {
    return pair.error();
  }
  return Scout(std::move(*pair));
}

Status Scout::send() const {
  ibv_send_wr request{};
  request.opcode = IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair_->get(), &request, &refused);
  return error == 0 ? Status() : system_error("post to a queue pair", error);
}

std::optional<ibv_wc_status> Scout::poll() const {
  ibv_wc entry{};
  return ibv_poll_cq(pair_->get()->send_cq, 1, &entry) > 0 ? std::optional(entry.status)
                                                           : std::nullopt;
}

}  // namespace railyard::ib
