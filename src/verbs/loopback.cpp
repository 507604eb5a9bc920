#include "verbs/loopback.hpp"

#include <thread>

#include "base/errors.hpp"
#include "base/log.hpp"

namespace railyard::verbs {
namespace {

// PCIe may give a read up after this long, so no working bus holds the writes ahead of one longer.
constexpr auto longest_write_in_flight = std::chrono::milliseconds(10);
constexpr std::uint32_t loopback_depth = 16;
constexpr std::uint32_t loopback_qkey = 1;

/// The address of the first port that is up.
std::optional<ibv_ah_attr> own_address(const Device& device) {
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    ibv_ah_attr address{};
    address.port_num = static_cast<std::uint8_t>(number);
    const auto port = device.port(address.port_num);
    const auto gids = device.gids(address.port_num);
    if (port && port->state == IBV_PORT_ACTIVE && !gids.empty()) {
      address.dlid = port->lid;
      address.is_global = 1;
      address.grh.dgid = gids.front().gid;
      address.grh.sgid_index = static_cast<std::uint8_t>(gids.front().gid_index);
      address.grh.hop_limit = 1;
      return address;
    }
  }
  return std::nullopt;
}

/// Returns an errno.
int make_ready_to_send(ibv_qp* pair, std::uint8_t port) {
  ibv_qp_attr attributes{};
  attributes.port_num = port;
  attributes.qkey = loopback_qkey;
  const auto enter = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    return ibv_modify_qp(pair, &attributes, IBV_QP_STATE | mask);
  };
  int error = enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  error = error != 0 ? error : enter(IBV_QPS_RTR, 0);
  return error != 0 ? error : enter(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

}  // namespace

void Loopback::flush_writes(const std::byte* address, std::uint32_t key) {
  const Deadline arrived = after(longest_write_in_flight);
  std::unique_lock lock(mutex_);
  const Status flushed = read(address, key, arrived);
  if (flushed) {
    return;
  }
  queues_.reset();
  if (!std::exchange(warned_, true)) {
    log(LogLevel::warning,
        "transfers into GPU memory wait {} ms for the writes of {} to arrive: {}",
        longest_write_in_flight.count(), device_->name(), flushed.error().detail());
  }
  lock.unlock();
  std::this_thread::sleep_until(arrived);
}

/// Datagram queue pairs are the one kind that InfiniBand, RoCE and EFA all have.
Result<std::unique_ptr<Loopback::Queues>> Loopback::open() const {
  auto address = own_address(*device_);
  if (!address) {
    return fail(Errc::no_device, "none of its ports is up");
  }
  auto queues = std::make_unique<Queues>();
  queues->self.reset(ibv_create_ah(device_->domain(), &*address));
  if (!queues->self) {
    return system_error("make an address handle", errno);
  }
  queues->completions.reset(
      ibv_create_cq(device_->context(), 2 * loopback_depth, nullptr, nullptr, 0));
  if (!queues->completions) {
    return system_error("make a completion queue", errno);
  }
  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = queues->completions.get();
  shape.cap.max_send_wr = loopback_depth;
  shape.cap.max_recv_wr = shape.cap.max_send_sge = shape.cap.max_recv_sge = 1;
  shape.qp_type = IBV_QPT_UD;
  shape.sq_sig_all = 1;
  queues->pair.reset(ibv_create_qp(device_->domain(), &shape));
  if (const int error =
          queues->pair ? make_ready_to_send(queues->pair.get(), address->port_num) : errno;
      error != 0) {
    return system_error("make a queue pair", error);
  }
  return queues;
}

/// It also succeeds at the deadline, and then a later call meets this read's completion.
Status Loopback::read(const std::byte* address, std::uint32_t key, Deadline deadline) {
  if (!queues_) {
    auto opened = open();
    if (!opened) {
      return opened.error();
    }
    queues_ = std::move(*opened);
  }
  ibv_sge source{reinterpret_cast<std::uintptr_t>(address), 1, key};
  ibv_send_wr request{};
  request.wr_id = ++reads_;
  request.sg_list = &source;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.ud = {queues_->self.get(), queues_->pair->qp_num, loopback_qkey};
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(queues_->pair.get(), &request, &refused); error != 0) {
    return system_error("post a send", error);
  }
  for (ibv_wc completion{};;) {
    const int count = ibv_poll_cq(queues_->completions.get(), 1, &completion);
    if (count < 0 || completion.status != IBV_WC_SUCCESS) {
      return fail(Errc::mapping_failed, "it cannot read from the GPU ({})",
                  count < 0 ? "polling failed" : ibv_wc_status_str(completion.status));
    }
    if (completion.wr_id == reads_ || (count == 0 && Clock::now() >= deadline)) {
      return {};
    }
  }
}

}  // namespace railyard::verbs
