#include "path_cache/fetcher.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/random.hpp"

namespace railyard::path_cache {
namespace {

using namespace std::chrono_literals;

constexpr Duration shortest_turn = 1ms;
// OpenSM repeats a Report that has gone unanswered for 200 ms.
constexpr Duration longest_turn = 50ms;
// Polling adds at most this fraction to the time that an answer takes.
constexpr int turns_per_wait = 32;
constexpr int arrivals_per_turn = 256;
constexpr Duration unsubscribe_timeout = 50ms;

}  // namespace

Fetcher::Fetcher(EventLoop& loop, const CacheSettings& settings, const PortInfo& port,
                 std::unique_ptr<Umad> umad, Reports reports, Function<void()> on_change)
    : loop_(loop),
      settings_(settings),
      umad_(std::move(umad)),
      updater_(settings, port, random_value<std::uint64_t>()),
      contents_(updater_.contents()),
      on_change_(std::move(on_change)) {
  if (reports == Reports::wanted) {
    claim_reports();
  }
  turn_after({});
}

Fetcher::~Fetcher() {
  // Unsubscribe, or the SA would go on sending Reports that nobody answers.
  if (updater_.subscribed() && !broken_) {
    unsubscribe(Trap::in_service);
    unsubscribe(Trap::out_of_service);
  }
}

void Fetcher::unsubscribe(Trap trap) {
  const auto id = random_value<std::uint32_t>();
  if (!umad_->ask(updater_.port(), ask_to_subscribe(id, trap, false), unsubscribe_timeout)) {
    return;
  }
  const Deadline deadline = after(unsubscribe_timeout);
  for (Deadline now = Clock::now(); now < deadline; now = Clock::now()) {
    if (const auto arrival = umad_->receive(deadline - now);
        !arrival || id_of(arrival->mad) == id) {
      return;
    }
  }
}

void Fetcher::claim_reports() {
  if (umad_->claim_reports()) {
    updater_.on_reports_claimed();
    return;
  }
  log(LogLevel::debug, "another process has the SA's reports for {}", contents_.device);
  next_claim_ = loop_.after(settings_.renewal, [this] { claim_reports(); });
}

void Fetcher::on_port(const PortInfo& port, bool event) {
  updater_.on_port(port, event, loop_.now());
  turn_after({});
}

void Fetcher::refresh() {
  updater_.refresh(loop_.now());
  turn_after({});
}

void Fetcher::turn_after(Duration wait) {
  next_turn_ = loop_.after(wait, [this] { turn(); });
}

void Fetcher::turn() {
  const Deadline now = loop_.now();
  receive();
  if (const auto request = updater_.poll(now)) {
    asked_at_ = now;
    if (const Status sent = umad_->ask(updater_.port(), request->mad, request->timeout); !sent) {
      log(LogLevel::info, "{}: {}", contents_.device, sent.error().detail());
      updater_.on_undelivered(request->mad, now);
    }
  }
  turn_after(updater_.awaits_answer()
                 ? std::clamp((now - asked_at_) / turns_per_wait, shortest_turn, longest_turn)
                 : longest_turn);
  if (Contents contents = updater_.contents(); contents != contents_) {
    contents_ = std::move(contents);
    on_change_();
  }
}

void Fetcher::receive() {
  for (int count = 0; count < arrivals_per_turn; ++count) {
    const auto arrival = umad_->receive();
    if (!arrival) {
      broken_ = broken_ || arrival.failed();
      return;
    }
    if (arrival->returned) {
      updater_.on_undelivered(arrival->mad, loop_.now());
    } else if (const auto answer = updater_.on_mad(arrival->mad, arrival->from_lid, loop_.now())) {
      umad_->answer(*arrival, *answer);
    }
  }
}

}  // namespace railyard::path_cache
