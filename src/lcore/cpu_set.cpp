#include "lcore/cpu_set.hpp"

#include <unistd.h>

namespace railyard {

CpuSet CpuSet::only(unsigned cpu) {
  CpuSet result;
  CPU_SET(cpu, &result.set_);
  return result;
}

CpuSet CpuSet::of_process() {
  static const CpuSet allowed = [] {
    CpuSet result;
    ::sched_getaffinity(::getpid(), sizeof result.set_, &result.set_);
    return result;
  }();
  return allowed;
}

std::vector<unsigned> CpuSet::list() const {
  std::vector<unsigned> cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set_)) {
      cpus.push_back(cpu);
    }
  }
  return cpus;
}

CpuSet CpuSet::without(const CpuSet& other) const {
  CpuSet result = *this;
  for (const unsigned cpu : other.list()) {
    CPU_CLR(cpu, &result.set_);
  }
  return result;
}

std::string CpuSet::to_string() const {
  std::string text;
  for (const unsigned cpu : list()) {
    text.append(text.empty() ? "" : ",").append(std::to_string(cpu));
  }
  return text;
}

bool CpuSet::pin_this_thread() const { return ::sched_setaffinity(0, sizeof set_, &set_) == 0; }

}  // namespace railyard
