#pragma once

#include <array>

#include "completion_queue.hpp"
#include "counter.hpp"

namespace railyard::ofi {

/// The flag of `fi_inject` and its kin, whose success has no entry. libfabric leaves this bit to
/// providers.
inline constexpr std::uint64_t no_entry = std::uint64_t{1} << 60U;

/// What the ending of an operation needs of it.
struct Operation {
  [[nodiscard]] bool has(std::uint64_t any_of) const { return (flags & any_of) != 0; }

  void* context = nullptr;
  /// Those of the call, and those that say what it is, such as `FI_TAGGED | FI_SEND`.
  std::uint64_t flags = 0;
};

/// The queues and counters that are bound to an endpoint, and which of them hears of what.
class Completions {
 public:
  int bind(CompletionQueue& queue, std::uint64_t flags);
  int bind(Counter& counter, std::uint64_t flags);
  void unbind();
  /// Whether there is a queue for each direction that these capabilities use.
  [[nodiscard]] bool suffice_for(std::uint64_t caps) const;

  /// `entry` has what only a receive reports.
  void succeed(Operation operation, fi_cq_tagged_entry entry = {});
  void fail(Operation operation, const Error& error, const fi_cq_tagged_entry& entry = {},
            std::size_t overflow = 0);
  void fail(Operation operation, int number, std::string text, fi_cq_tagged_entry entry = {},
            std::size_t overflow = 0);

 private:
  struct Direction {
    Use<CompletionQueue> queue;
    bool is_selective = false;
  };
  static constexpr std::array<std::uint64_t, 4> counted{FI_SEND, FI_RECV, FI_READ, FI_WRITE};

  void count(Operation operation, bool succeeded);
  Direction& end(Operation operation, bool succeeded, fi_cq_tagged_entry& entry);

  Direction transmit_;
  Direction receive_;
  std::array<Use<Counter>, counted.size()> counters_;
  std::uint64_t with_counter_ = 0;  ///< those of `counted` that have one
};

}  // namespace railyard::ofi
