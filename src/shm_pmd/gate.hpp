#pragma once

#include <atomic>
#include <memory>

#include "pmd/same_host.hpp"
#include "shm_pmd/channel.hpp"
#include "shm_pmd/segment.hpp"

namespace railyard::shm {

/// Owns a lane's segment, so that any thread can withdraw exposures even after the lane has gone.
class Gate final : public pmd::Gate, public pmd::LentReads {
 public:
  /// `fence` sets this in every generation. No key can hold it, so nothing is exposed again.
  static constexpr std::uint64_t fenced_bit = std::uint64_t{1} << 63U;

  Gate(Mapping segment, Role role, std::weak_ptr<const Channel> channel);

  bool withdraw(pmd::GroupMask groups) override;
  void fence() override;
  pmd::LentReads* lent_reads() override { return this; }
  [[nodiscard]] bool is_being_read() const override { return theirs().reading == Reading::awaited; }
  void disown_read() override { advance_read(Reading::awaited, Reading::disowned); }
  [[nodiscard]] bool fenced() const { return fenced_.load(); }

  [[nodiscard]] Side& ours() const { return side_of(segment_, role_); }
  [[nodiscard]] Side& theirs() const { return side_of(segment_, opposite(role_)); }

 private:
  void advance_read(Reading from, Reading to) const {
    theirs().reading.compare_exchange_strong(from, to);
  }

  Mapping segment_;
  Role role_;
  std::weak_ptr<const Channel> channel_;
  std::atomic<bool> fenced_ = false;
};

}  // namespace railyard::shm
