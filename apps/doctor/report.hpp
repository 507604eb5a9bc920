#pragma once

#include <optional>
#include <string>
#include <vector>

#include "doctor/finding.hpp"
#include "doctor/matrix.hpp"

namespace railyard::doctor {

struct Report {
  std::vector<Finding> findings;
  std::optional<Matrix> matrix;

  [[nodiscard]] std::size_t count(Verdict verdict) const;
};

/// Of at most 80 columns, unless one word or command is longer. Safe on a terminal.
std::vector<std::string> to_lines(const Report& report, bool colour);
std::string to_json(const Report& report);

}  // namespace railyard::doctor
