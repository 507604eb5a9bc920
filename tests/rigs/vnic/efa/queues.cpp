#include "efa/queues.hpp"

#include "efa/srd.hpp"

namespace vnic::efa {
namespace {

struct Transition {
  ibv_qp_state from;
  ibv_qp_state to;
  std::uint32_t required;
  std::uint32_t optional;
};

constexpr std::uint32_t addressing = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
constexpr std::uint32_t while_running = IBV_QP_CUR_STATE | IBV_QP_QKEY;
constexpr std::uint32_t known_attributes = IBV_QP_STATE | addressing | while_running |
                                           IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY |
                                           IBV_QP_EN_SQD_ASYNC_NOTIFY;
constexpr auto transitions = std::to_array<Transition>({
    {IBV_QPS_RESET, IBV_QPS_INIT, addressing, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, addressing},
    {IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, while_running | IBV_QP_RNR_RETRY},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, while_running},
    {IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
    {IBV_QPS_SQD, IBV_QPS_RTS, 0, while_running},
    {IBV_QPS_SQD, IBV_QPS_SQD, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
});

bool allowed(ibv_qp_state from, ibv_qp_state to, std::uint32_t attributes) {
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) {
    return attributes == 0;
  }
  return std::ranges::any_of(transitions, [&](const Transition& rule) {
    return rule.from == from && rule.to == to && (attributes & ~rule.optional) == rule.required;
  });
}

/// A doorbell holds a running 16-bit count. Acquiring it orders the descriptors behind it.
bool rung_past(const Region& doorbell, std::uint16_t taken) {
  return static_cast<std::uint16_t>(doorbell.word().load(std::memory_order_acquire)) != taken;
}

template <class T>
T slot_of(const Region& ring, std::uint32_t index) {
  return read_as<T>({ring.data() + index * sizeof(T), sizeof(T)});
}

}  // namespace

Cq::Cq(Context& context, Shape wanted, std::shared_ptr<Channel> channel)
    : shape(wanted),
      ring(context.allocate(std::size_t{shape.depth} * shape.entry_size)),
      doorbell(context.allocate(sizeof(std::uint32_t))),
      trap(context.machine().engine, context.calls(), [this] { arm(); }),
      counters_(context.device().counters),
      channel_(std::move(channel)) {}

// The register alone will not do: libefa leaves it stale when a poll runs until the CQ is empty.
std::uint32_t Cq::unpolled() const {
  const std::uint32_t by_calls = produced_ - trap.polled();
  const std::uint32_t by_register = (produced_ - doorbell.word()) & 0xffff;
  return shape.depth > 0xffff ? by_calls : std::min(by_calls, by_register);
}

void Cq::push(Cqe entry) {
  if (unpolled() >= shape.depth) {
    die("a CQ of " + std::to_string(shape.depth) +
        " entries overflowed; give it room for all send and receive queues that use it");
  }
  entry.phase = (produced_ & shape.depth) == 0;
  const auto words = std::bit_cast<std::array<std::uint32_t, sizeof entry / 4>>(entry);
  auto* slot = reinterpret_cast<std::uint32_t*>(
      ring.data() + std::size_t{produced_++ % shape.depth} * shape.entry_size);
  std::copy_n(words.begin() + 1, shape.entry_size / 4 - 1, slot + 1);
  // The first word holds the phase, which publishes the entry and the data before it.
  std::atomic_ref(*slot).store(words[0], std::memory_order_release);
  if (armed_) {
    fire();
  }
}

// Arming writes the consumer index, so that entries which the program has not seen fire at once.
void Cq::arm() {
  armed_ = channel_ != nullptr;
  if (armed_ && rung_past(doorbell, static_cast<std::uint16_t>(produced_))) {
    fire();
  }
}

void Cq::fire() {
  armed_ = false;
  ++counters_.events;
  events_ += channel_->post(shape.address) ? 1 : 0;
}

std::uint32_t Cq::retire_events() {
  return channel_ ? events_ - channel_->withdraw(shape.address) : 0;
}

Route::Route(Srd& transport, std::shared_ptr<EfaPd> owner, Place own, Place peer,
             Claims::Claim entry)
    : srd(transport), pd(std::move(owner)), from(own), to(peer), claim(std::move(entry)) {
  srd.attach(*this);
}

Route::~Route() {
  pd->routes.erase(to);
  srd.detach(*this);
}

Qp::Qp(Context& context, Srd& srd, Shape wanted, Claims::Claim claim)
    : shape(std::move(wanted)),
      place(context.place()),
      device(context.device()),
      posted_writes(context.posted_writes()),
      send_ring(context.allocate(shape.send_slots * sizeof(SendWqe))),
      receive_ring(context.allocate(shape.receive_slots * sizeof(ReceiveDescriptor))),
      send_doorbell(context.allocate(sizeof(std::uint32_t))),
      receive_doorbell(context.allocate(sizeof(std::uint32_t))),
      trap(context.machine().engine, context.calls()),
      chance(context.machine().fabric.settings(), place, claim.number()),
      rnr_retry(device.hardware.generation == Generation::send ? 0 : endless_retries),
      srd_(srd),
      claim_(std::move(claim)) {
  ++device.counters.qps_created;
  srd_.attach(*this);
}

Qp::~Qp() {
  posted_writes.flush(number());
  srd_.detach(*this);
}

void Qp::modify(const ib_uverbs_modify_qp& request) {
  const auto has = [&](std::uint32_t attribute) { return (request.attr_mask & attribute) != 0; };
  const auto next = has(IBV_QP_STATE) ? static_cast<ibv_qp_state>(request.qp_state) : state;
  require(!has(IBV_QP_PORT) || request.port_num == 1);
  require(!has(IBV_QP_QKEY) || request.qkey < 0x8000'0000, EPERM);
  require(!has(~known_attributes), EOPNOTSUPP);
  require(allowed(state, next, request.attr_mask & ~std::uint32_t{IBV_QP_STATE}));
  require(!has(IBV_QP_CUR_STATE) || request.cur_qp_state == state);
  require(!has(IBV_QP_PKEY_INDEX) || request.pkey_index == 0, EOPNOTSUPP);
  if (has(IBV_QP_RNR_RETRY)) {
    require(shape.reliable && request.rnr_retry <= endless_retries);
    require(device.hardware.generation != Generation::send, EOPNOTSUPP);
    rnr_retry = request.rnr_retry;
  }
  qkey = has(IBV_QP_QKEY) ? request.qkey : qkey;
  sq_psn = has(IBV_QP_SQ_PSN) ? request.sq_psn : sq_psn;
  state = next;
  posted_writes.flush(number());
  if (state == IBV_QPS_ERR) {
    fail();
  } else if (state == IBV_QPS_RESET) {
    reset();
  }
}

void Qp::fail() {
  state = IBV_QPS_ERR;
  srd_.flush(*this);
  flush_posted();
}

void Qp::reset() {
  srd_.cancel(*this);
  send_doorbell.word() = sends_taken_ = 0;
  receive_doorbell.word() = descriptors_taken_ = 0;
}

std::optional<SendWqe> Qp::take_send() {
  if (!rung_past(send_doorbell, sends_taken_)) {
    return std::nullopt;
  }
  const bool phase = (sends_taken_ & shape.send_slots) != 0;
  const auto wqe = slot_of<SendWqe>(send_ring, sends_taken_++ % shape.send_slots);
  if (wqe.phase != phase || !wqe.is_meta || wqe.extension || !wqe.first || !wqe.last) {
    die("the doorbell of QP " + std::to_string(number()) + " was rung for a malformed WQE");
  }
  if (!wqe.signalled) {
    die("QP " + std::to_string(number()) + " has an unsignalled WQE, which EFA does not support");
  }
  return wqe;
}

std::optional<Receive> Qp::take_receive() {
  Receive receive;
  while (rung_past(receive_doorbell, descriptors_taken_) && receive.count < max_receive_sges) {
    const auto part =
        slot_of<ReceiveDescriptor>(receive_ring, descriptors_taken_++ % shape.receive_slots);
    if (part.first != 0) {
      receive.request_id = part.request_id;
    }
    receive.buffers.at(receive.count++) = {part.length, part.key, part.address};
    if (part.last != 0) {
      return receive;
    }
  }
  if (receive.count > 0) {
    die("QP " + std::to_string(number()) + " has a receive without a last descriptor");
  }
  return std::nullopt;
}

void Qp::complete_send(const SendWqe& wqe, Status status) {
  Cqe entry{};
  entry.request_id = wqe.request_id;
  entry.status = status;
  entry.queue = Queue::send;
  entry.operation = wqe.operation;
  report(*shape.send_cq, entry);
}

void Qp::complete_receive(const Receive& receive, Status status, Cqe entry) {
  entry.request_id = receive.request_id;
  entry.status = status;
  entry.queue = Queue::receive;
  posted_writes.flush(number());
  report(*shape.receive_cq, entry);
}

void Qp::report(Cq& cq, Cqe entry) const {
  if (device.removed()) {
    return;
  }
  if (entry.status != Status::ok) {
    ++device.counters.errors.at(static_cast<std::size_t>(entry.status));
  }
  entry.qp = number();
  cq.push(entry);
}

void Qp::flush_posted() {
  while (const auto wqe = take_send()) {
    complete_send(*wqe, Status::flushed);
  }
  while (const auto receive = take_receive()) {
    complete_receive(*receive, Status::flushed, Cqe());
  }
}

}  // namespace vnic::efa
