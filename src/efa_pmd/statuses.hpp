#pragma once

// The device's own error codes. Verbs folds several of them into one status, so the driver does not
// use that.

#include <cstdint>

#include "efa_pmd/nic.hpp"

namespace railyard::efa {

/// A completion's `vendor_err`.
enum class VendorError : std::uint32_t {  // NOLINT(performance-enum-size)
  none = 0,
  flushed = 1,
  queue_fault = 2,
  unsupported = 3,
  bad_handle = 4,
  bad_lkey = 5,
  too_long = 6,
  bad_rkey = 7,
  reset_by_peer = 8,
  no_such_queue = 9,
  not_ready = 10,
  receive_too_small = 11,
  bad_response = 12,
  stopped_answering = 13,
  no_handle_at_peer = 14,
  never_answered = 15,
  feature_mismatch = 18,
};

/// Whether the request failed here. That may have stopped its queue pair.
constexpr bool is_local(VendorError error) {
  return error >= VendorError::flushed && error <= VendorError::too_long;
}
constexpr bool is_silence(VendorError error) {
  return error == VendorError::stopped_answering || error == VendorError::never_answered;
}

/// Makes an error that names the likely cause.
Error explain(VendorError error, const Nic& nic, const Gid& peer);

}  // namespace railyard::efa
