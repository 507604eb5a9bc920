#include "efa_pmd/quarantine.hpp"

#include <algorithm>

#include "base/backoff.hpp"
#include "base/random.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_question = 500ms;
constexpr Duration rarest_question = 1min;
constexpr Duration longest_answer = 1min;
// Each question to a dead peer holds an address handle, and slots of the manager's queue pair.
constexpr std::ptrdiff_t max_open_questions = 16;

}  // namespace

Quarantine::Suspect::Suspect(Quarantine& all, const Metadata& peer, std::uint32_t token,
                             Reservation reservation)
    : all_(all),
      peer_(peer),
      token_(token),
      reservation_(std::move(reservation)),
      reached_at_(all.loop_.now()) {
  rest();
}

void Quarantine::Suspect::ask() {
  due = all_.loop_.now() + longest_answer;
  channel = all_.channels_.begin(peer_, *this);
  channel->send(MessageType::lane_query, bytes_of(token_));
}

void Quarantine::Suspect::rest() {
  channel.reset();
  due = all_.loop_.now() +
        backoff(++questions_, first_question, rarest_question, random_value<std::uint64_t>());
}

void Quarantine::Suspect::on_message(MessageType type, Decoder /*fields*/) {
  cleared = cleared || type == MessageType::lane_absent;
  rest();
  all_.review_after({});
}

/// A device answers for a process that is stopped, and says so of one that has exited.
void Quarantine::Suspect::on_completion(VendorError error) {
  if (error == VendorError::none || error == VendorError::not_ready) {
    reached_at_ = all_.loop_.now();
  }
  cleared = cleared || error == VendorError::no_such_queue;
}

void Quarantine::Suspect::on_end(const Error& reason) {
  const bool is_dead =
      reason.code() == Errc::unreachable && all_.loop_.now() >= reached_at_ + all_.silence_;
  cleared = cleared || is_dead || reason.code() == Errc::peer_restarted;
  rest();
  all_.review_after({});
}

void Quarantine::add(const Metadata& peer, std::uint32_t token, Reservation reservation) {
  suspects_.emplace_front(*this, peer, token, std::move(reservation));
  if (suspects_.size() == 1 && !stopped_) {
    review_after(first_question);
  }
}

void Quarantine::stop() {
  stopped_ = true;
  timer_.reset();
  std::ranges::for_each(suspects_, &Suspect::rest);
}

void Quarantine::review_after(Duration wait) {
  timer_ = loop_.after(wait, [this] { review(); });
}

void Quarantine::review() {
  suspects_.remove_if([](const Suspect& suspect) { return suspect.cleared; });
  auto open = std::ranges::count_if(
      suspects_, [](const Suspect& suspect) { return suspect.channel != nullptr; });
  std::list<Suspect> asked;
  for (auto next = suspects_.begin(); next != suspects_.end();) {
    const auto suspect = next++;
    if (loop_.now() < suspect->due) {
      continue;
    }
    if (suspect->channel) {
      suspect->rest();
    } else if (open++ < max_open_questions) {
      suspect->ask();
      asked.splice(asked.end(), suspects_, suspect);
    }
  }
  suspects_.splice(suspects_.end(), asked);
  if (!suspects_.empty()) {
    review_after(first_question);
  }
}

}  // namespace railyard::efa
