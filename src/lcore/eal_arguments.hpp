#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

#include "lcore/cpu_set.hpp"

namespace railyard {

/// The DPDK release that this was built for, such as 2211 for 22.11.
unsigned dpdk_release();

/// A user's EAL arguments, read as a DPDK release would read them. EAL itself cannot be asked:
/// given an option that it does not know, or one twice, it exits from release 25.11 on.
class EalArguments {
 public:
  /// What an option speaks of, and so which of Railyard's defaults it replaces.
  enum class Topic : std::uint8_t {
    other,
    lcores,
    size,
    prefers_huge_pages,
    needs_huge_pages,
    nics,
    telemetry,
  };

  struct Option {
    /// Adds the option's words to a command line.
    void append_to(std::vector<std::string>& words) const;

    std::string_view name;      ///< the long one
    std::string_view spelling;  ///< the name or the alias, whichever was given
    Topic topic = Topic::other;
    std::optional<std::string> value{};
    bool value_is_optional = false;
  };

  explicit EalArguments(std::span<const std::string> words, unsigned release = dpdk_release());

  /// The first mistake, if there is one. Only EAL judges most values.
  [[nodiscard]] const Status& status() const { return status_; }
  /// Abbreviations are written out. Of an option that cannot be repeated, only the last is kept.
  [[nodiscard]] const std::vector<Option>& options() const { return options_; }
  /// Each gives null if there is no such option.
  [[nodiscard]] const Option* find(std::string_view name) const;
  [[nodiscard]] const Option* find(Topic topic) const;

  [[nodiscard]] bool chooses_lcores() const { return find(Topic::lcores) != nullptr; }
  /// The CPUs of each lcore that is listed.
  [[nodiscard]] std::vector<CpuSet> lcores() const;

 private:
  /// Takes one option from the front of `words`.
  Status take(std::span<const std::string>& words, unsigned release);
  [[nodiscard]] Status check_values() const;

  std::vector<Option> options_;
  Status status_;
};

}  // namespace railyard
