#include "perf/run.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::perf {
namespace {

/// How many operations may be issued between two polls.
std::uint64_t batch_for(const Plan& plan) {
  const std::uint32_t wanted = plan.bytes() <= cache_line ? 512 : 128;
  return std::uint64_t{plan.burst} * std::max(wanted / plan.burst, 1U);
}

/// A step that completes a few small operations takes little longer than reading the clock.
std::uint32_t steps_per_sample(const Plan& plan) {
  const bool windowed = !plan.plain_sends() && !plan.plain_puts();
  return windowed && plan.test == Test::rate && plan.bytes() <= cache_line ? 16 : 1;
}

}  // namespace

Run::Run(const Plan& plan, Session session, Sender& sender)
    : plan_(plan),
      session_(std::move(session)),
      sender_(sender),
      batch_(batch_for(plan)),
      steps_per_sample_(steps_per_sample(plan)) {}

void Run::start(const Limit& limit) {
  active_ = true;
  flush_ = Flush::due;
  first_ = sender_.issued();
  last_ = first_ + std::min(limit.messages, Limit().messages - first_);
  time_limit_ = limit.time;
  totals_ = {};
  rounds_.clear();
  sender_.submit_times().clear();
  sampled_ = progress();
  started_ = sampled_at_ = Clock::now();
}

void Run::step() {
  if (plan_.plain_sends()) {
    // The clock is read while the next message is already on its way.
    issue();
    sample();
  } else {
    // Here the call itself can be most of the operation, and belongs to the next round.
    if (++unsampled_steps_ == steps_per_sample_) {
      unsampled_steps_ = 0;
      sample();
    }
    issue();
  }
  if (!sender_.status()) [[unlikely]] {
    abort(sender_.status().error());
  } else if (sender_.issued() == last_) [[unlikely]] {
    finish();
  }
}

void Run::abort(const Error& error) {
  active_ = false;
  if (status_) {
    status_ = error;
  }
}

void Run::issue() {
  const std::uint64_t total =
      std::min(last_, plan_.test == Test::lat ? progress() + 1 : sender_.issued() + batch_);
  if (total > sender_.issued()) {
    sender_.issue(total);
  }
}

void Run::sample() {
  if (progress() == sampled_) {
    // The counter wraps, so that waiting seldom reads the clock.
    if (++idle_steps_ == 0 && Clock::now() - sampled_at_ > progress_timeout) [[unlikely]] {
      abort(fail(Errc::timed_out, "nothing completed for {}; check that the peer's worker polls",
                 format_duration(progress_timeout)));
    }
    return;
  }
  const Clock::time_point now = Clock::now();
  const Duration wait = now - std::exchange(sampled_at_, now);
  sampled_ = progress();
  totals_.longest_stall = std::max(totals_.longest_stall, wait);
  if (plan_.test == Test::lat) {
    rounds_.record(static_cast<std::uint64_t>(wait.count()));
  }
  if (now - started_ >= time_limit_) [[unlikely]] {
    stop();
  }
}

/// A flush tells when the receiver has everything.
void Run::finish() {
  const bool answered = progress() >= last_;
  if (flush_ == Flush::due && (answered || plan_.test != Test::lat)) {
    const auto flush = session_.flush({.on_done = [this](const Status& status) {
      flush_ = Flush::done;
      if (!status) {
        abort(status.error());
      }
    }});
    if (flush) {
      flush_ = Flush::sent;
    } else if (flush.failed()) {
      abort(flush.error());
    }
  } else if (flush_ == Flush::done && answered && sender_.completed() == last_) {
    const Clock::time_point end = plan_.test == Test::lat ? sampled_at_ : Clock::now();
    totals_ = {last_ - first_, end - started_, std::max(totals_.longest_stall, end - sampled_at_)};
    active_ = false;
  }
}

}  // namespace railyard::perf
