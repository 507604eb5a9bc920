#include "lcore/thread.hpp"

#include <pthread.h>

#include <system_error>

#include "base/errors.hpp"
#include "base/log.hpp"

namespace railyard {

Result<std::jthread> start_thread(std::string name, const CpuSet& cpus, Function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::jthread([name = std::move(name), cpus, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name.c_str());
      if (!cpus.pin_this_thread()) {
        log(LogLevel::warning, "cannot pin thread {} to CPU {}", name, cpus.to_string());
      }
      body();
    });
  } catch (const std::system_error& error) {
    return system_error("start a thread", error.code().value());
  }
}

}  // namespace railyard
