#pragma once

// How the provider reports what goes wrong.

#include <exception>
#include <new>
#include <string_view>

#include <rdma/fi_errno.h>

#include <railyard/error.hpp>

namespace railyard::ofi {

/// The positive `FI_E…` number that is nearest in meaning.
int errno_of(const Error& error);

/// Writes a line to standard error. An MPI prints only an error's number, and libfabric's log is
/// off by default, so the cause and the remedy would otherwise reach nobody.
void warn(std::string_view text) noexcept;

/// Keeps exceptions from libfabric's callers, which are written in C.
template <class Body>
auto guarded(const Body& body) noexcept -> decltype(body()) {
  using Return = decltype(body());
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return static_cast<Return>(-FI_ENOMEM);
  } catch (const std::exception& error) {
    warn(error.what());
    return static_cast<Return>(-FI_EOTHER);
  }
}

}  // namespace railyard::ofi
