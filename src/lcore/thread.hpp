#pragma once

#include <csignal>
#include <string>
#include <thread>

#include <railyard/function.hpp>
#include <railyard/result.hpp>

#include "base/immovable.hpp"
#include "lcore/cpu_set.hpp"

namespace railyard {

/// Threads started in its scope never take asynchronous signals, which so go to the application's.
class SignalsBlocked : Immovable {
 public:
  SignalsBlocked();
  ~SignalsBlocked();

 private:
  sigset_t before_{};
};

/// A named thread on `cpus`, with signals blocked.
Result<std::jthread> start_thread(std::string name, const CpuSet& cpus, Function<void()> body);

}  // namespace railyard
