#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

namespace railyard {

class Account;

/// A limit on bytes that one worker's sessions share. One message at a time may be held on top of
/// it, as the overdraft, so that no message is too large for it. Any thread may use it.
struct Budget {
  [[nodiscard]] std::size_t total() const { return used + overdraft; }

  const std::size_t limit;
  /// What a session that holds nothing may always take.
  const std::size_t allowance;
  std::atomic<std::size_t> used = 0;
  std::atomic<std::size_t> overdraft = 0;
};

/// Bytes that count against an account until this is destroyed. It keeps the account alive.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge&& other) = delete;
  ~Charge() {
    if (account_) {
      refund();
    }
  }

  explicit operator bool() const { return account_ != nullptr; }
  /// Stops counting the bytes early.
  void refund();

 private:
  friend class Account;

  Charge(std::shared_ptr<Account> account, std::size_t size, bool is_overdraft);

  std::shared_ptr<Account> account_;
  std::size_t size_ = 0;
  bool is_overdraft_ = false;
};

/// One session's share of a budget. Any thread may use it.
class Account : public std::enable_shared_from_this<Account> {
 public:
  /// `owner` keeps the budget alive.
  Account(std::shared_ptr<void> owner, Budget& budget)
      : owner_(std::move(owner)), budget_(budget) {}

  [[nodiscard]] std::size_t used() const { return used_.load(std::memory_order_relaxed); }
  /// Whether `try_charge` would succeed now, with the overdraft allowed.
  [[nodiscard]] bool has_room(std::size_t size) const {
    return fits(size, budget_.used.load(std::memory_order_relaxed)) ||
           (used() == 0 && budget_.overdraft.load(std::memory_order_relaxed) == 0);
  }
  /// Gives an empty charge if there is no room. Only a session that holds nothing gets the
  /// overdraft.
  [[nodiscard]] Charge try_charge(std::size_t size, bool may_overdraw = true);
  /// Charges for bytes that are here already, whether or not there is room.
  [[nodiscard]] Charge charge(std::size_t size);

 private:
  friend class Charge;

  /// A session leaves as much free as it holds, up to an eighth of the budget. So one alone can use
  /// nearly all of it, and those that are stuck still leave room for the others.
  [[nodiscard]] bool fits(std::size_t size, std::size_t taken) const {
    const std::size_t own = used();
    return (own == 0 && size <= budget_.allowance) ||
           taken + size + std::min(own, budget_.limit / 8) <= budget_.limit;
  }

  std::atomic<std::size_t> used_ = 0;
  std::shared_ptr<void> owner_;
  Budget& budget_;
};

}  // namespace railyard
