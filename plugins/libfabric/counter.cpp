#include "counter.hpp"

#include <mutex>

namespace railyard::ofi {

int Counter::open(Domain& domain, fi_cntr_attr* attributes, fid_cntr** result, void* context) {
  if (attributes->events != FI_CNTR_EVENTS_COMP || !can_wait_by(attributes->wait_obj) ||
      attributes->flags != 0) {
    return -FI_ENOSYS;
  }
  *result = (new Counter(domain, context))->handle();
  return 0;
}

template <Counter::Count Which>
std::uint64_t Counter::read() {
  const std::lock_guard lock(domain_->progress);
  domain_->progress.poll();
  return this->*Which;
}

template <Counter::Count Which, bool Adds>
int Counter::change(std::uint64_t value) {
  const std::lock_guard lock(domain_->progress);
  this->*Which = (Adds ? this->*Which : 0) + value;
  domain_->progress.notify();
  return 0;
}

Counter::Counter(Domain& domain, void* context) : Object(FI_CLASS_CNTR, context), domain_(domain) {
  static constinit auto table = table_of<fi_ops_cntr>([](fi_ops_cntr& ops) {
    ops.read = thunk<&Counter::read<&Counter::successes_>>;
    ops.readerr = thunk<&Counter::read<&Counter::errors_>>;
    ops.add = thunk<&Counter::change<&Counter::successes_, true>>;
    ops.adderr = thunk<&Counter::change<&Counter::errors_, true>>;
    ops.set = thunk<&Counter::change<&Counter::successes_, false>>;
    ops.seterr = thunk<&Counter::change<&Counter::errors_, false>>;
    ops.wait = thunk<&Counter::wait>;
  });
  handle()->ops = &table;
}

int Counter::wait(std::uint64_t threshold, int timeout) {
  const std::lock_guard lock(domain_->progress);
  const std::uint64_t errors = errors_;
  if (!domain_->progress.wait(Progress::deadline_in(timeout),
                              [&] { return successes_ >= threshold || errors_ != errors; })) {
    return -FI_ETIMEDOUT;
  }
  return successes_ >= threshold ? 0 : -FI_EAVAIL;
}

}  // namespace railyard::ofi
