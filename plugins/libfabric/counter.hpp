#pragma once

#include "domain.hpp"

namespace railyard::ofi {

/// Counts the operations that have succeeded, and those that have failed.
class Counter : public Object<Counter, fid_cntr> {
 public:
  static int open(Domain& domain, fi_cntr_attr* attributes, fid_cntr** result, void* context);

  [[nodiscard]] const Domain& domain() const { return *domain_; }
  /// It needs the lock.
  void count(bool succeeded) {
    ++(succeeded ? successes_ : errors_);
    domain_->progress.notify();
  }

 private:
  using Count = std::uint64_t Counter::*;

  Counter(Domain& domain, void* context);

  template <Count Which>
  std::uint64_t read();
  template <Count Which, bool Adds>
  int change(std::uint64_t value);
  int wait(std::uint64_t threshold, int timeout);

  Use<Domain> domain_;
  std::uint64_t successes_ = 0;
  std::uint64_t errors_ = 0;
};

}  // namespace railyard::ofi
