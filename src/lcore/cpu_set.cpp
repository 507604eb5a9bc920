#include "lcore/cpu_set.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

namespace railyard {

CpuSet CpuSet::of(const std::vector<unsigned>& cpus) {
  CpuSet result;
  for (const unsigned cpu : cpus) {
    CPU_SET(cpu, &result.set_);
  }
  return result;
}

CpuSet CpuSet::of_process() {
  // Not the main thread's alone: an application's own EAL has pinned that to one lcore.
  static const CpuSet allowed = [] {
    CpuSet result = of_this_thread();
    std::error_code error;
    for (std::filesystem::directory_iterator task("/proc/self/task", error), end;
         !error && task != end; task.increment(error)) {
      const auto thread =
          static_cast<pid_t>(std::strtol(task->path().filename().c_str(), nullptr, 10));
      // A /proc of another PID namespace has other numbers.
      if (cpu_set_t its{}; ::tgkill(::getpid(), thread, 0) == 0 &&
                           ::sched_getaffinity(thread, sizeof its, &its) == 0) {
        CPU_OR(&result.set_, &result.set_, &its);
      }
    }
    return result;
  }();
  return allowed;
}

CpuSet CpuSet::of_thread(pid_t thread) {
  CpuSet result;
  ::sched_getaffinity(thread, sizeof result.set_, &result.set_);
  return result;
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
