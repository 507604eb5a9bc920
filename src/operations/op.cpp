#include "operations/op.hpp"

#include "operations/operations.hpp"

namespace railyard {

void Op::deliver() {
  StreamListener& session = table->stream().listener();
  table->admit(*this);
  session.drop_reference();
}

void Op::on_timer() { table->on_deadline(*this); }

std::optional<pmd::RemoteMemory> Op::lend(const LaneState& lane, Bytes bytes) {
  const MutableBytes read(const_cast<std::byte*>(bytes.data()), bytes.size());  // It is only read.
  const auto memory = lane.outlet->expose({.bytes = read, .group = lent_buffers_group});
  exposed = exposed || memory.has_value();
  if (memory && token) {
    token->share_with(lane.gate);
  }
  return memory;
}

Error Op::loss() const {
  return token && !token->valid()
             ? Error(Errc::timed_out)
             : Error(Errc::cancelled,
                     "the local region was destroyed; keep it until its puts and gets have ended");
}

Result<std::unique_ptr<OpPool>> OpPool::create(unsigned count, int numa_node) {
  auto pool = Pool::create(count, sizeof(Op), numa_node);
  if (!pool) {
    return pool.error();
  }
  return std::make_unique<OpPool>(std::move(*pool), count);
}

OpPool::OpPool(Pool pool, unsigned count)
    : pool_(std::move(pool)), count_(count), admitted_(count) {
  for (std::uint32_t place = 0; place < count; ++place) {
    ::new (pool_.at(place)) Op(static_cast<OperationId>(one_use + place));
  }
}

Op& OpPool::make_anyway(Operations& table, Caller caller) {
  Op* op = make(table, caller);
  if (op == nullptr) {
    op = new Op(OperationId::none);
    op->table = &table;
  }
  return *op;
}

Op& OpPool::make_extra(Operations& table) {
  const std::lock_guard lock(extras_mutex_);
  if (free_extras_.empty()) {
    const std::uint64_t place = static_cast<std::uint64_t>(count_) + extras_.size();
    free_extras_.push_back(&extras_.emplace_back(static_cast<OperationId>(one_use + place)));
  }
  Op& op = *free_extras_.back();
  free_extras_.pop_back();
  extras_in_use_.add();
  op.table = &table;
  return op;
}

void OpPool::destroy(Op& op, Caller caller) {
  const OperationId id = op.id;
  if (id == OperationId::none) {
    delete &op;
    return;
  }
  if (op.stage != Stage::submitted) {
    set_admitted(op, nullptr);
  }
  std::destroy_at(&op);
  if (place_of(id) < count_) [[likely]] {
    give(*std::construct_at(&op, id), caller);
    return;
  }
  const std::lock_guard lock(extras_mutex_);
  free_extras_.push_back(std::construct_at(&op, next_use(id)));
  extras_in_use_.subtract();
}

}  // namespace railyard
