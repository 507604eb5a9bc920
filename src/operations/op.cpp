#include "operations/op.hpp"

#include <array>

#include "operations/operations.hpp"

namespace railyard {

struct OpPool::Slot {
  std::uint32_t place;
  std::uint32_t uses;
  alignas(Op) std::array<std::byte, sizeof(Op)> op;
};

void Op::deliver() {
  StreamListener& session = table.stream().listener();
  table.admit(*this);
  session.drop_reference();
}

void Op::on_timer() { table.on_deadline(*this); }

std::optional<pmd::RemoteMemory> Op::lend(const LaneState& lane, Bytes bytes) {
  const MutableBytes lent(const_cast<std::byte*>(bytes.data()), bytes.size());  // It is only read.
  const auto memory = lane.outlet->expose({.bytes = lent, .group = lent_buffers_group});
  exposed = exposed || memory.has_value();
  if (memory && loan) {
    loan->share_with(lane.gate);
  }
  return memory;
}

Error Op::loss() const {
  return loan && !loan->stands()
             ? Error(Errc::timed_out)
             : Error(Errc::cancelled,
                     "the local region was destroyed; keep it until its puts and gets have ended");
}

Result<std::unique_ptr<OpPool>> OpPool::create(unsigned count, int numa_node) {
  auto pool = Pool::create(count, sizeof(Slot), numa_node);
  if (!pool) {
    return pool.error();
  }
  return std::make_unique<OpPool>(std::move(*pool), count);
}

OpPool::OpPool(Pool pool, unsigned count) : pool_(std::move(pool)), admitted_(count) {
  for (std::uint32_t place = 0; place < count; ++place) {
    auto* const slot = static_cast<Slot*>(pool_.at(place));
    slot->place = place;
    slot->uses = 0;
  }
}

Op* OpPool::make(Operations& table, Caller caller) {
  auto* const slot = static_cast<Slot*>(pool_.take(caller));
  if (slot == nullptr) {
    return nullptr;
  }
  in_use_.add(1, caller);
  slot->uses = std::max(slot->uses + 1, 1U);  // Zero would make `OperationId::none`.
  const auto id = static_cast<OperationId>((std::uint64_t{slot->uses} << 32U) | slot->place);
  return ::new (slot->op.data()) Op(table, id);
}

Op& OpPool::make_anyway(Operations& table, Caller caller) {
  Op* const op = make(table, caller);
  return op != nullptr ? *op : *new Op(table, OperationId::none);
}

void OpPool::admit(Op& op) {
  if (op.id != OperationId::none) {
    admitted_[place_of(op.id)] = &op;
  }
}

void OpPool::destroy(Op& op, Caller caller) {
  if (op.id == OperationId::none) {
    delete &op;
    return;
  }
  if (op.stage != Stage::submitted) {
    admitted_[place_of(op.id)] = nullptr;
  }
  op.~Op();
  pool_.give(reinterpret_cast<std::byte*>(&op) - offsetof(Slot, op), caller);
  in_use_.add(-1, caller);
}

}  // namespace railyard
