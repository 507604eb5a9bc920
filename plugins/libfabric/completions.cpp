#include "completions.hpp"

namespace railyard::ofi {

int Completions::bind(CompletionQueue& queue, std::uint64_t flags) {
  if ((flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0) {
    return -FI_EBADFLAGS;
  }
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  if ((transmits && transmit_.queue) || (receives && receive_.queue)) {
    return -FI_EINVAL;
  }
  for (Direction* const direction :
       {transmits ? &transmit_ : nullptr, receives ? &receive_ : nullptr}) {
    if (direction != nullptr) {
      direction->queue = Use(queue);
      direction->is_selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
    }
  }
  return 0;
}

int Completions::bind(Counter& counter, std::uint64_t flags) {
  if ((flags & ~(FI_SEND | FI_RECV | FI_READ | FI_WRITE)) != 0) {
    return -FI_EBADFLAGS;
  }
  for (std::size_t kind = 0; kind < counted.size(); ++kind) {
    if ((flags & counted[kind]) != 0) {
      counters_[kind] = Use(counter);
      with_counter_ |= counted[kind];
    }
  }
  return 0;
}

void Completions::unbind() {
  transmit_.queue = {};
  receive_.queue = {};
  for (Use<Counter>& counter : counters_) {
    counter = {};
  }
  with_counter_ = 0;
}

bool Completions::suffice_for(std::uint64_t caps) const {
  return (transmit_.queue || (caps & (FI_SEND | FI_READ | FI_WRITE)) == 0) &&
         (receive_.queue || (caps & FI_RECV) == 0);
}

[[gnu::noinline]] void Completions::count(Operation operation, bool succeeded) {
  for (std::size_t kind = 0; kind < counted.size(); ++kind) {
    if (counters_[kind] && operation.has(counted[kind]) && !operation.has(FI_PEEK)) {
      counters_[kind]->count(succeeded);
    }
  }
}

/// Counts the operation, completes its entry, and says where that belongs.
inline Completions::Direction& Completions::end(Operation operation, bool succeeded,
                                                fi_cq_tagged_entry& entry) {
  if (operation.has(with_counter_)) {
    count(operation, succeeded);
  }
  entry.op_context = operation.context;
  entry.flags |= operation.flags & (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV |
                                    FI_READ | FI_WRITE | FI_REMOTE_WRITE);
  return operation.has(FI_RECV | FI_REMOTE_WRITE) ? receive_ : transmit_;
}

void Completions::succeed(Operation operation, fi_cq_tagged_entry entry) {
  const Direction& direction = end(operation, true, entry);
  const bool is_wanted =
      !direction.is_selective || operation.has(FI_COMPLETION) || (entry.flags & FI_MULTI_RECV) != 0;
  if (is_wanted && !operation.has(no_entry) && direction.queue) {
    direction.queue->add(entry);
  }
}

[[gnu::noinline]] void Completions::fail(Operation operation, const Error& error,
                                         const fi_cq_tagged_entry& entry, std::size_t overflow) {
  // Programs that expect these errors often leave the fields for a text uninitialised.
  const bool is_routine = error.code() == Errc::cancelled || error.code() == Errc::truncated;
  fail(operation, errno_of(error), is_routine ? "" : error.message(), entry, overflow);
}

[[gnu::noinline]] void Completions::fail(Operation operation, int number, std::string text,
                                         fi_cq_tagged_entry entry, std::size_t overflow) {
  if (const Direction& direction = end(operation, false, entry); direction.queue) {
    direction.queue->add_error(entry, number, std::move(text), overflow);
  }
}

}  // namespace railyard::ofi
