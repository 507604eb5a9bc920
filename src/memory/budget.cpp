#include "memory/budget.hpp"

#include <utility>

namespace railyard {

Charge::Charge(std::shared_ptr<Account> account, std::size_t size, bool is_overdraft)
    : account_(std::move(account)), size_(size), is_overdraft_(is_overdraft) {
  account_->used_.fetch_add(size, std::memory_order_relaxed);
}

void Charge::refund() {
  const std::size_t size = std::exchange(size_, 0);
  Budget& budget = account_->budget_;
  (is_overdraft_ ? budget.overdraft : budget.used).fetch_sub(size, std::memory_order_relaxed);
  account_->used_.fetch_sub(size, std::memory_order_relaxed);
}

Charge Account::try_charge(std::size_t size, bool may_overdraw) {
  // Several threads may ask at once, so the test and the charge are one step.
  for (std::size_t taken = budget_.used; fits(size, taken);) {
    if (budget_.used.compare_exchange_weak(taken, taken + size)) {
      return {shared_from_this(), size, false};
    }
  }
  std::size_t free = 0;
  if (may_overdraw && used() == 0 && budget_.overdraft.compare_exchange_strong(free, size)) {
    return {shared_from_this(), size, true};
  }
  return {};
}

Charge Account::charge(std::size_t size) {
  budget_.used.fetch_add(size, std::memory_order_relaxed);
  return {shared_from_this(), size, false};
}

}  // namespace railyard
