#include "efa_pmd/statuses.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::efa {
namespace {

struct Explanation {
  VendorError error;
  Errc code;
  std::string_view what;
  std::string_view advice;
};

constexpr std::string_view see_the_kernel = "see `dmesg`, and the version of the efa driver";
constexpr std::string_view same_release = "run the same release on both nodes";

constexpr auto explanations = std::to_array<Explanation>({
    {VendorError::flushed, Errc::system, "the queue pair has stopped", see_the_kernel},
    {VendorError::queue_fault, Errc::system, "the queue pair has failed", see_the_kernel},
    {VendorError::unsupported, Errc::system, "the device lacks the operation", see_the_kernel},
    {VendorError::bad_handle, Errc::system, "the address handle is not valid", see_the_kernel},
    {VendorError::bad_lkey, Errc::mapping_failed, "the local memory could not be reached",
     "it must stay registered, and be writable for a get"},
    {VendorError::too_long, Errc::system, "the request is too long for the device", see_the_kernel},
    {VendorError::bad_rkey, Errc::bad_key,
     "a key was used after deregistration, or beyond its range or rights",
     "revoke keys before destroying their region"},
    {VendorError::reset_by_peer, Errc::peer_lost, "the peer's device reset the connection",
     "its instance may have restarted"},
    {VendorError::no_such_queue, Errc::peer_lost, "the peer's queue pair does not exist",
     "its node has probably exited"},
    {VendorError::not_ready, Errc::unreachable, "the peer has no receive buffer",
     "check that it is being polled"},
    {VendorError::receive_too_small, Errc::protocol, "the peer's receive buffer is too small",
     same_release},
    {VendorError::bad_response, Errc::protocol, "the peer's device answered nonsense",
     see_the_kernel},
    {VendorError::stopped_answering, Errc::unreachable, "the peer's device stopped answering",
     "check that its instance runs, and that the security group has not changed"},
    {VendorError::no_handle_at_peer, Errc::unreachable,
     "the peer holds no address handle for this device",
     "its table may be too full; use fewer peers at once"},
    {VendorError::never_answered, Errc::unreachable, "the peer's device never answered",
     "the security group must allow all traffic to and from itself, and both instances must be in "
     "one availability zone and VPC"},
    {VendorError::feature_mismatch, Errc::incompatible, "the two devices' features do not match",
     "use instances of one family, with the same efa driver"},
});

}  // namespace

Error explain(VendorError error, const Nic& nic, const Gid& peer) {
  const auto* const known = std::ranges::find(explanations, error, &Explanation::error);
  const Explanation found =
      known != explanations.end()
          ? *known
          : Explanation{error, Errc::unreachable, "the request failed", see_the_kernel};
  return fail(found.code, "{} to {}: {} (EFA error {}); {}", nic.name, to_string(peer), found.what,
              static_cast<unsigned>(error), found.advice);
}

}  // namespace railyard::efa
