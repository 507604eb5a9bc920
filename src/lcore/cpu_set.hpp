#pragma once

#include <sched.h>

#include <string>
#include <vector>

namespace railyard {

class CpuSet {
 public:
  CpuSet() = default;
  explicit CpuSet(const cpu_set_t& set) : set_(set) {}
  static CpuSet only(unsigned cpu);
  /// What the process was allowed when this was first asked, before any of its threads was pinned.
  static CpuSet of_process();

  [[nodiscard]] std::vector<unsigned> list() const;
  [[nodiscard]] bool empty() const { return CPU_COUNT(&set_) == 0; }
  [[nodiscard]] CpuSet without(const CpuSet& other) const;
  /// `0,2,3`.
  [[nodiscard]] std::string to_string() const;

  /// False if the kernel refuses.
  [[nodiscard]] bool pin_this_thread() const;

 private:
  cpu_set_t set_{};
};

}  // namespace railyard
