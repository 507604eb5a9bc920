#include "efa_pmd/message_queue.hpp"

#include "base/errors.hpp"

namespace railyard::efa {

Result<MessageQueue> MessageQueue::create(const std::shared_ptr<const Nic>& nic,
                                          const verbs::BufferSource& source, Counts first,
                                          Counts most, std::optional<std::uint32_t> qkey) {
  const auto sends = verbs::BufferSupply::create(source, first.sends, most.sends);
  const auto receives =
      sends ? verbs::BufferSupply::create(source, first.receives, most.receives) : sends.error();
  auto srd =
      receives ? Srd::create(nic, {most.sends, most.receives, false, qkey}) : receives.error();
  if (!srd) {
    return srd.error();
  }
  MessageQueue queue{*sends, std::make_unique<verbs::ReceivePool>(*receives), std::move(*srd)};
  queue.adopt_new_receives();
  if (const int error = queue.receives->post(*queue.srd->pair()); error != 0) {
    return system_error("fill a receive queue on " + nic->name, error);
  }
  return queue;
}

}  // namespace railyard::efa
