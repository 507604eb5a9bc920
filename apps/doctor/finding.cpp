#include "doctor/finding.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"

namespace railyard::doctor {

void Findings::add(Finding finding) {
  const auto same = std::ranges::find_if(all_, [&](const Finding& other) {
    return other.verdict == finding.verdict && other.summary == finding.summary &&
           other.fix == finding.fix;
  });
  if (same == all_.end()) {
    all_.push_back(std::move(finding));
    return;
  }
  for (std::string& subject : finding.subjects) {
    if (std::ranges::find(same->subjects, subject) == same->subjects.end()) {
      same->subjects.push_back(std::move(subject));
    }
  }
}

void Findings::add(std::string subject, Finding finding) {
  finding.subjects = {std::move(subject)};
  add(std::move(finding));
}

Findings& Findings::or_else(Finding finding) {
  if (all_.empty()) {
    add(std::move(finding));
  }
  return *this;
}

Finding explain(Verdict verdict, const Error& error, std::string_view otherwise) {
  const std::string_view text = error.detail();
  const std::size_t divider = text.rfind("; ");
  if (divider == std::string_view::npos) {
    return {verdict, std::string(text), std::string(otherwise)};
  }
  return {verdict, std::string(text.substr(0, divider)), std::string(text.substr(divider + 2))};
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t shown = 3;
  return names.size() <= shown + 1
             ? join(names)
             : fmt::format("{} and {} more", join(std::span(names).first(shown)),
                           names.size() - shown);
}

}  // namespace railyard::doctor
