#include "mlx5/queues.hpp"

#include "mlx5/adapters.hpp"

namespace vnic::mlx5 {
namespace {

/// Left in a CQ's record after each arm, since the next can have the same value.
constexpr std::uint32_t arm_taken = 0xffff'ffff;

/// Zero stands for 2 GiB.
std::uint64_t length_of(const mlx5_wqe_data_seg& segment) {
  return segment.byte_count == 0 ? std::uint64_t{1} << 31 : be32toh(segment.byte_count);
}

/// Calls `visit(memory, bytes before it)` for each part of a range of the buffers.
template <class Visit>
bool walk(const Buffers& buffers, const Pd& pd, std::uint32_t rights, std::uint64_t offset,
          std::uint64_t size, Visit visit) {
  std::uint64_t done = 0;
  for (const mlx5_wqe_data_seg& segment : buffers.segments) {
    const std::uint64_t skipped = std::min(offset, length_of(segment));
    const std::uint64_t part = std::min(size - done, length_of(segment) - skipped);
    offset -= skipped;
    if (part > 0) {
      const auto memory =
          pd.translate(be32toh(segment.lkey), be64toh(segment.addr) + skipped, part, rights);
      if (!memory) {
        return false;
      }
      visit(*memory, std::exchange(done, done + part));
    }
  }
  return done == size;
}

}  // namespace

Claims::Claim claim_one(const Context& context, Resource resource, std::uint32_t limit) {
  auto claim = context.machine().fabric.claims().take(context.place().device, resource, limit);
  require(claim.has_value(), ENOMEM);
  return std::move(*claim);
}

std::uint64_t Buffers::length() const {
  std::uint64_t sum = 0;
  for (const mlx5_wqe_data_seg& segment : segments) {
    sum += length_of(segment);
  }
  return sum;
}

bool Buffers::read(const Pd& pd, std::uint64_t offset, std::span<std::byte> into) const {
  return walk(*this, pd, 0, offset, into.size(), [&](Bytes memory, std::uint64_t done) {
    std::memcpy(&into[done], memory.data(), memory.size());
  });
}

bool Buffers::write(const Pd& pd, std::uint64_t offset, Bytes data) const {
  return walk(*this, pd, IBV_ACCESS_LOCAL_WRITE, offset, data.size(),
              [&](std::span<std::byte> memory, std::uint64_t done) {
                pd.store(memory, data.subspan(done, memory.size()));
              });
}

bool Buffers::writable(const Pd& pd, std::uint64_t size) const {
  return walk(*this, pd, IBV_ACCESS_LOCAL_WRITE, 0, size, [](Bytes, std::uint64_t) {});
}

Cq::Cq(Context& context, Shape wanted, std::shared_ptr<Channel> channel)
    : shape(wanted),
      claim(claim_one(context, Resource::cq)),
      trap(context.machine().engine, context.calls(), [this] { take_arm(); }),
      events(std::move(channel), shape.address),
      counters_(context.device().counters) {
  arm_word() = arm_taken;
}

std::atomic_ref<std::uint32_t> Cq::arm_word() const {
  return std::atomic_ref(reinterpret_cast<std::uint32_t*>(shape.record)[1]);
}

void Cq::push(mlx5_cqe64 entry, std::uint8_t opcode, bool solicited, Bytes scattered) {
  if (!shape.ignores_overrun &&
      ((produced_ - read_record(shape.record, 0)) & mask_24) >= shape.depth) {
    die("a CQ of " + std::to_string(shape.depth) +
        " entries overflowed; give it room for all its queues, and keep its doorbell record up "
        "to date");
  }
  const std::uint64_t slot = shape.ring + std::uint64_t{produced_ % shape.depth} * shape.entry_size;
  auto* last_half = reinterpret_cast<mlx5_cqe64*>(slot + shape.entry_size) - 1;
  unsigned flags =
      unsigned{opcode} << 4 | (solicited ? 2U : 0U) | ((produced_ & shape.depth) != 0 ? 1U : 0U);
  std::memcpy(last_half, &entry, offsetof(mlx5_cqe64, op_own));
  if (!scattered.empty()) {
    const bool large = scattered.size() > sizeof entry / 2;
    std::memcpy(large ? last_half - 1 : last_half, scattered.data(), scattered.size());
    flags |= large ? MLX5_INLINE_SCATTER_64 : MLX5_INLINE_SCATTER_32;
    ++counters_.scattered_to_cqe;
  }
  // The last byte holds the owner, which publishes the entry and the data before it.
  std::atomic_ref(last_half->op_own)
      .store(static_cast<std::uint8_t>(flags), std::memory_order_release);
  ++produced_;
  if (solicited) {
    solicited_until_ = produced_;
  }
  if (armed_ == Armed::for_any || (armed_ == Armed::for_solicited && solicited)) {
    fire();
  }
}

void Cq::push_error(mlx5_cqe64 entry, std::uint8_t opcode, Syndrome syndrome) {
  auto error = std::bit_cast<mlx5_err_cqe>(entry);
  error.syndrome = static_cast<std::uint8_t>(syndrome);
  ++counters_.errors.at(error.syndrome);
  push(std::bit_cast<mlx5_cqe64>(error), opcode, true);
}

// The request holds a count of the events that the program has taken, and its consumer index.
void Cq::take_arm() {
  if (arm_word() == arm_taken) {
    return;
  }
  const std::uint32_t request = be32toh(arm_word().exchange(arm_taken));
  if ((request >> 28 & 3) != (fired_ & 3)) {
    return;  // an event is on its way already
  }
  const bool any = (request & MLX5_CQ_DB_REQ_NOT_SOL) == 0;
  const std::uint32_t unpolled = (produced_ - request) & mask_24;
  armed_ = std::max(armed_, any ? Armed::for_any : Armed::for_solicited);
  if (unpolled > (any ? 0 : produced_ - solicited_until_)) {
    fire();
  }
}

void Cq::fire() {
  armed_ = Armed::no;
  ++fired_;
  ++counters_.events;
  events.raise();
}

std::uint16_t ReceiveQueue::posted() const {
  return shape.depth == 0 ? 0 : static_cast<std::uint16_t>(read_record(shape.record, 0) - taken_);
}

std::optional<Receive> ReceiveQueue::take() {
  const std::uint16_t waiting = posted();
  if (waiting == 0) {
    return std::nullopt;
  }
  if (waiting > shape.depth - (shape.linked ? 1 : 0) || (shape.linked && next_ >= shape.depth)) {
    die("a receive queue's doorbell record or links go past its " + std::to_string(shape.depth) +
        " entries");
  }
  Receive receive{.index = shape.linked ? next_ : taken_, .buffers = {}};
  ++taken_;
  Bytes entry(reinterpret_cast<const std::byte*>(shape.ring) +
                  std::size_t{receive.index % shape.depth} * shape.stride,
              shape.stride);
  if (shape.linked) {
    next_ = be16toh(read_as<mlx5_wqe_srq_next_seg>(entry).next_wqe_index);
    entry = entry.subspan(sizeof(mlx5_wqe_srq_next_seg));
  }
  for (; !entry.empty(); entry = entry.subspan(sizeof(mlx5_wqe_data_seg))) {
    const auto segment = read_as<mlx5_wqe_data_seg>(entry);
    if (be32toh(segment.lkey) == MLX5_INVALID_LKEY) {
      break;
    }
    receive.buffers.segments.push_back(segment);
  }
  return receive;
}

Srq::Srq(Context& context, Adapters& adapters, Shape wanted)
    : shape(std::move(wanted)),
      place(context.place()),
      events(context.async_events(), shape.address),
      adapters_(adapters),
      claim_(claim_one(context, Resource::srq)),
      queue_(shape.queue) {
  adapters_.attach(*this);
}

Srq::~Srq() { adapters_.detach(*this); }

std::optional<Receive> Srq::take() {
  auto receive = queue_.take();
  if (receive && queue_.posted() < limit) {
    limit = 0;
    events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
  }
  return receive;
}

}  // namespace vnic::mlx5
