#include "connect/path_check.hpp"

#include <algorithm>

#include "base/descriptors.hpp"

namespace railyard {
namespace {

// A path that loses half of its packets each way answers one probe in four, and so fails one check
// in 10,000. Most checks end with their first probe.
constexpr unsigned probe_count = 32;
constexpr Duration least_span = std::chrono::milliseconds(500);

}  // namespace

// A lane is reported after two retransmissions, so its silence covers a probe's round trip.
PathCheck::PathCheck(ConnectContext& context, PeerState& peer, RailPair rails,
                     std::shared_ptr<SessionHost> worker, Duration silence)
    : context_(context),
      peer_(peer),
      rails_(rails),
      worker_(std::move(worker)),
      begun_(context.loop.now()),
      span_(std::max(least_span, silence)),
      timer_(context.loop.after({}, [this] { send_probe(); })) {}

void PathCheck::send_probe() {
  if (std::ranges::any_of(probes_, [](const ConnectAttempt& probe) {
        return probe.in_driver && probe.in_driver->has_reached_host();
      })) {
    peer_.on_path_reached(rails_);
    return;
  }
  if (!check_spare_descriptors()) {
    peer_.end_check(rails_);  // A probe that cannot be sent proves nothing.
    return;
  }
  if (probes_.size() == probe_count) {
    failed_ = true;
    probes_.clear();
    return;
  }
  ConnectAttempt& probe = probes_.emplace_back();
  probe.rails = rails_;
  peer_.start(probe, worker_, [this](const Result<pmd::Connection>& answer) {
    if (!answer && answer.error().code() == alive_refusal) {
      peer_.on_path_reached(rails_);
    }
  });
  timer_ = context_.loop.after(span_ / probe_count, [this] { send_probe(); });
}

}  // namespace railyard
