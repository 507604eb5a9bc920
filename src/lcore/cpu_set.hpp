#pragma once

#include <sched.h>

#include <string>
#include <vector>

namespace railyard {

class CpuSet {
 public:
  CpuSet() = default;
  explicit CpuSet(const cpu_set_t& set) : set_(set) {}
  static CpuSet of(const std::vector<unsigned>& cpus);
  static CpuSet only(unsigned cpu) { return of({cpu}); }
  /// What the process's threads were allowed between them when this was first asked, before the
  /// library pinned any.
  static CpuSet of_process();
  static CpuSet of_this_thread() { return of_thread(0); }
  /// Empty if the thread has ended.
  static CpuSet of_thread(pid_t thread);

  bool operator==(const CpuSet& other) const { return CPU_EQUAL(&set_, &other.set_); }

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
