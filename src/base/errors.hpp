#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <railyard/result.hpp>

namespace railyard {

/// An error whose text names the cause and then, after a semicolon, the remedy.
template <class... Args>
Error fail(Errc code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

std::string errno_text(int number);
/// Makes the error "cannot ACTION: REASON", with a remedy where the number suggests one.
Error system_error(std::string_view action, int number = errno);
/// Reads an error code from a peer. One that this release does not know becomes `protocol`.
Errc errc_from_wire(unsigned value);

}  // namespace railyard
