#pragma once

#include <sched.h>

#include <string>

#include "base/cpu.hpp"
#include "base/units.hpp"
#include "support/must.hpp"

namespace railyard::bench {

using test::must;

inline double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

inline Duration seconds_from(const std::string& text) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(std::stod(text)));
}

/// Pins the calling thread to one of the CPUs that the first caller was allowed, counted from 0.
inline void pin_to(unsigned index) {
  static const cpu_set_t allowed = [] {
    cpu_set_t set{};
    ::sched_getaffinity(0, sizeof set, &set);
    return set;
  }();
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) && index-- == 0) {
      cpu_set_t one{};
      CPU_SET(cpu, &one);
      ::sched_setaffinity(0, sizeof one, &one);
      return;
    }
  }
}

/// Steps a second, after a warm-up. The clock is read once in each `batch` of them.
template <class Step>
double rate_of(Duration time, unsigned batch, const Step& step) {
  double rate = 0;
  for (const Duration length : {time / 10, time}) {
    const Deadline start = Clock::now();
    Duration elapsed{};
    std::uint64_t steps = 0;
    for (; steps == 0 || elapsed < length; steps += batch, elapsed = Clock::now() - start) {
      for (unsigned done = 0; done < batch; ++done) {
        step();
      }
    }
    rate = static_cast<double>(steps) / in_seconds(elapsed);
  }
  return rate;
}

}  // namespace railyard::bench
