#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <railyard/result.hpp>

namespace railyard::doctor {

enum class Verdict : std::uint8_t { not_applicable, ok, warning, failure };

struct Finding {
  Verdict verdict = Verdict::ok;
  std::string summary;
  /// Of a warning or a failure. Commands stand between backticks.
  std::string fix{};
  /// The devices, ports, workers or pairs that it is true of.
  std::vector<std::string> subjects{};
  std::string_view check{};
};

/// One check's findings. Those that say the same of several subjects are joined.
class Findings {
 public:
  Findings() = default;
  Findings(Finding only) { add(std::move(only)); }

  void add(Finding finding);
  void add(std::string subject, Finding finding);
  /// Adds `finding` if there is no other.
  Findings& or_else(Finding finding);

  [[nodiscard]] const std::vector<Finding>& all() const { return all_; }

 private:
  std::vector<Finding> all_;
};

inline Finding not_applicable(std::string why) { return {Verdict::not_applicable, std::move(why)}; }
inline Finding fine(std::string summary) { return {Verdict::ok, std::move(summary)}; }

/// Splits the library's "cause; remedy". `otherwise` is the fix for an error that names none.
Finding explain(Verdict verdict, const Error& error, std::string_view otherwise);

/// `1 pair`, `2 pairs`.
std::string counted(std::size_t count, std::string_view noun);
/// `a, b, c and 29 more`.
std::string some_of(const std::vector<std::string>& names);

}  // namespace railyard::doctor
