#pragma once

#include <optional>
#include <thread>
#include <vector>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"
#include "lcore/cpu_set.hpp"

namespace railyard {

/// Where a worker runs.
struct Lcore {
  CpuSet cpus{};
  int numa_node = 0;
  /// Set if EAL keeps a thread for it.
  std::optional<unsigned> eal_id{};
  /// Tells other nodes on this host that the CPU is taken.
  Fd claim{};
};

/// One for each lcore that EAL was given.
std::vector<Lcore> eal_lcores();
/// Each on an allowed CPU that no other node has taken. When those run out the rest share all the
/// allowed ones, and the scheduler decides.
std::vector<Lcore> free_lcores(unsigned count);

/// Runs a function on an lcore: on EAL's thread if that is free, else on a new one. Destroying it
/// waits for the function to return.
class LcoreThread : Immovable {
 public:
  static Result<std::unique_ptr<LcoreThread>> start(const Lcore& lcore, std::string name,
                                                    Function<void()> body);
  explicit LcoreThread(Function<void()> body) : body_(std::move(body)) {}
  ~LcoreThread();

 private:
  static int run_on_eal_thread(void* self);

  Function<void()> body_;
  std::optional<unsigned> eal_id_;
  /// Repeats, where a race detector can see it, the hand-over that EAL makes.
  std::atomic<bool> running_ = false;
  std::jthread thread_;
};

}  // namespace railyard
