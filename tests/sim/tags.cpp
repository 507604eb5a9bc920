#include "sim/tags.hpp"

#include <algorithm>

#include "session/session_core.hpp"
#include "sim/workload.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t most_tagged = 100;
constexpr Tag high_bit = Tag{1} << 63U;

bool is_end_of_session(Errc code) {
  return code == Errc::closed || code == Errc::peer_lost || code == Errc::shut_down;
}

TagOutbox& outbox_of(const Party& party) { return Access::core(party.session)->sender().tags(); }

}  // namespace

void TagWorkload::act(Party& party, bool by_worker) {
  const bool sends = random_.chance(55);
  for (std::size_t left = random_.scale(1, 16); left != 0; --left) {
    if (sends && sends_.size() < most_tagged) {
      send(party, by_worker);
    } else if (!sends && postings_.size() < most_tagged) {
      post_one(party);
    }
  }
}

std::size_t TagWorkload::draw_size() {
  return random_.scale(0, random_.chance(70) ? 300 : std::min(mix_.largest, 100 * kib));
}

Tag TagWorkload::draw_tag() { return random_.below(4) | (random_.chance(20) ? high_bit : 0); }

Deadline TagWorkload::draw_deadline() {
  return random_.chance(mix_.deadline_percent) ? world_.now() + random_.scale(1us, 100ms)
                                               : no_deadline;
}

bool TagWorkload::is_safe(const Party& party) {
  return party.safe_until == no_deadline && party.other->safe_until == no_deadline;
}

void TagWorkload::send(Party& party, bool by_worker) {
  Send& one = sends_.emplace_back(sends_.size(), &party, draw_tag());
  one.content = party.memory->fresh_content(draw_size());
  one.buffer = party.memory->copy_of(one.content);
  one.watched = random_.chance(60);
  one.synchronous = random_.chance(15);
  longest_ = std::max(longest_, one.content.size());
  submit(one, by_worker);
}

void TagWorkload::submit(Send& send, bool by_worker) {
  Options options;
  if (send.watched) {
    send.deadline = draw_deadline();
    options = {[this, &send](const Status& status) { on_sent(send, status); }, send.deadline};
  }
  const auto sent = send.party->session.send_tagged(
      {send.tag, send.buffer, send.id, send.synchronous}, std::move(options));
  send.waits_for_room = sent.try_again();
  send.was_refused = send.was_refused || send.waits_for_room;
  if (!sent) {
    world_.trace("tagged message {} is refused: {}", send.id, sent.error().detail());
    world_.count(Seen::refused_tags, sent.try_again() ? 1 : 0);
    world_.require(sent.try_again() || !is_safe(*send.party),
                   "tagged message {} was refused without cause", send.id);
    send.deadline = no_deadline;
    return;
  }
  world_.trace("{} sends tagged message {} in session {}: tag {:x}, {} bytes",
               send.party->process->name(), send.id, send.party->number, send.tag,
               send.content.size());
  world_.require(!send.ended, "promise 1: tagged message {} ended inside its call", send.id);
  world_.count(Seen::paused_tags, outbox_of(*send.party).is_paused() ? 1 : 0);
  send.accepted = true;
  send.by_worker = by_worker;
  send.turn = ++turns_;
  send.handle = *sent;
  send.party->may_miss_tagged |= !send.watched && mix_.deadline_percent != 0;
  if (!send.watched || send.content.size() <= small_message_size) {
    send.party->memory->scribble(std::exchange(send.buffer, {}), Scribble::handed_back);
  }
  if (send.watched && random_.chance(mix_.cancel_percent)) {
    world_.after(random_.scale(1us, 30ms), [&send] { cancel(send); });
  }
}

void TagWorkload::on_writable(Party& party) {
  for (Send& send : sends_) {
    if (send.party == &party && send.waits_for_room) {
      submit(send, true);
    }
  }
}

void TagWorkload::cancel(Send& send) {
  send.cancelled = send.cancelled || !send.ended;
  send.party->process->act(send.by_worker, [&] { send.party->session.cancel(send.handle); });
}

void TagWorkload::give_up(const std::byte* source) {
  for (Send& send : sends_) {
    if (send.accepted && !send.ended && source >= send.buffer.data() &&
        source < send.buffer.data() + send.buffer.size()) {
      cancel(send);
    }
  }
}

void TagWorkload::on_sent(Send& send, const Status& status) {
  world_.trace("tagged message {} ends: {}", send.id,
               status ? "success" : status.error().message());
  world_.record(send.id);
  world_.require(!std::exchange(send.ended, true), "promise 1: tagged message {} ended twice",
                 send.id);
  world_.require(send.deadline == no_deadline ||
                     world_.now() <= send.party->process->polled_after(send.deadline),
                 "promise 1: tagged message {} ended after its deadline", send.id);
  if (!status) {
    send.error = status.error();
    const Errc code = status.error().code();
    // The deadline may be that of the receive.
    world_.require((code == Errc::timed_out && mix_.deadline_percent != 0) ||
                       (code == Errc::cancelled && send.cancelled) ||
                       (is_end_of_session(code) && !is_safe(*send.party)),
                   "promise 2: tagged message {} failed without cause: {}", send.id,
                   status.error().detail());
  }
  send.party->memory->scribble(send.buffer, Scribble::handed_back);
}

TagWorkload::Posting& TagWorkload::draft(Receive::Kind kind, const Party& party, std::size_t size) {
  Posting& posting = postings_.emplace_back(postings_.size(), kind, party.process, party.memory);
  posting.before = party.memory->fresh_content(kind == Receive::Kind::receive ? size : 0);
  posting.buffer = party.memory->copy_of(posting.before);
  return posting;
}

void TagWorkload::post_one(Party& party) {
  using enum Receive::Kind;
  const Receive::Kind kind = random_.chance(75) ? receive : random_.one_of({probe, claim});
  Posting& posting = draft(kind, party, random_.chance(60) ? longest_ : draw_size());
  posting.tag = draw_tag();
  posting.mask = random_.one_of<Tag>({~Tag{0}, ~Tag{0}, ~Tag{0}, ~high_bit, 1, 2, high_bit, 0});
  posting.from = random_.chance(50) ? &party : nullptr;
  posting.deadline = draw_deadline();
  post(posting);
  if (random_.chance(mix_.cancel_percent)) {
    world_.after(random_.scale(1us, 30ms), [this, &posting] {
      posting.cancelled = true;
      posting.process->act(posts_by_worker(*posting.process),
                           [&] { posting.process->host().receives().cancel(posting.handle); });
    });
  }
}

bool TagWorkload::posts_by_worker(const Process& process) {
  return posts_by_worker_.try_emplace(&process, !random_.chance(mix_.other_thread_percent))
      .first->second;
}

void TagWorkload::post(Posting& posting) {
  world_.trace("{} posts receive {} of kind {}: tag {:x}, mask {:x}, session {}, {} bytes",
               posting.process->name(), posting.id, static_cast<int>(posting.kind), posting.tag,
               posting.mask, posting.from != nullptr ? static_cast<int>(posting.from->number) : -1,
               posting.buffer.size());
  ReceiveHandler on_done = [this, &posting](const Status& status, const Envelope& envelope) {
    on_ended(posting, status, envelope);
  };
  ClaimHandler on_claim = [this, &posting](Result<ClaimedMessage> claimed) {
    on_ended(posting, claimed ? Status() : claimed.error(),
             claimed ? claimed->envelope() : Envelope());
    if (claimed) {
      on_claimed(posting, std::move(*claimed));
    }
  };
  posting.process->act(posts_by_worker(*posting.process), [&] {
    posting.handle = or_throw(posting.process->host().receives().submit(
        {.kind = posting.kind,
         .tag = posting.tag,
         .mask = posting.mask,
         .from =
             posting.from != nullptr ? &Access::core(posting.from->session)->tag_inbox() : nullptr,
         .buffer = posting.buffer,
         .on_done = &on_done,
         .on_claim = &on_claim,
         .deadline = posting.deadline}));
  });
  world_.require(!posting.ended, "promise 1: receive {} ended inside its call", posting.id);
}

/// A little later, the message is received or dropped.
void TagWorkload::on_claimed(const Posting& claim, ClaimedMessage message) {
  world_.after(random_.scale(1us, 10ms), [this, &claim, held = std::move(message)]() mutable {
    claim.process->act(!random_.chance(mix_.other_thread_percent), [&] {
      if (random_.chance(70)) {
        Posting& posting =
            draft(Receive::Kind::receive, *claim.matched->party->other, held.envelope().size);
        posting.of_claim = true;
        posting.matched = claim.matched;
        or_throw(held.receive(posting.buffer,
                              [this, &posting](const Status& status, const Envelope& envelope) {
                                on_ended(posting, status, envelope);
                              }));
      }
      held = {};
    });
  });
}

void TagWorkload::receive_the_rest() {
  // They are counted first, since posting one may run the callbacks of those before it.
  std::vector<Posting*> rest;
  for (const Send& send : sends_) {
    if ((send.accepted || send.waits_for_room) && send.taker == nullptr) {
      rest.push_back(&draft(Receive::Kind::receive, *send.party->other, send.content.size()));
    }
  }
  for (Posting* const posting : rest) {
    post(*posting);
  }
}

void TagWorkload::on_ended(Posting& posting, const Status& status, const Envelope& envelope) {
  world_.trace("receive {} ends, with message {}: {}", posting.id,
               envelope.session ? std::to_string(envelope.data) : "none",
               status ? "success" : status.error().message());
  world_.record(posting.id + (envelope.data << 16U));
  world_.require(!std::exchange(posting.ended, true), "promise 1: receive {} ended twice",
                 posting.id);
  world_.require(posting.deadline == no_deadline ||
                     world_.now() <= posting.process->polled_after(posting.deadline),
                 "promise 1: receive {} ended after its deadline", posting.id);
  world_.require(envelope.session || !status, "receive {} succeeded with nothing", posting.id);
  if (envelope.session) {
    on_matched(posting, envelope);
  }
  if (!status) {
    check_error(posting, status.error());
  }
  check_buffer(posting, status);
  posting.memory->scribble(posting.buffer, Scribble::handed_back);
}

void TagWorkload::on_matched(Posting& posting, const Envelope& envelope) {
  Send& send = sends_.at(envelope.data);
  world_.count(posting.kind == Receive::Kind::receive ? Seen::receives : Seen::probes);
  world_.require(send.accepted && envelope.session == send.party->other->session &&
                     envelope.tag == send.tag && envelope.size == send.content.size() &&
                     (posting.of_claim ? posting.matched == &send : posting.matches(send)),
                 "promise 2: receive {} got the wrong envelope, or message", posting.id);
  posting.matched = &send;
  posting.session_was_safe = is_safe(*send.party);
  if (posting.kind != Receive::Kind::probe && !posting.of_claim) {
    world_.require(std::exchange(send.taker, &posting) == nullptr,
                   "promise 2: tagged message {} was received twice", send.id);
  }
}

void TagWorkload::check_buffer(const Posting& posting, const Status& status) const {
  const Bytes buffer = posting.buffer;
  const Bytes content = posting.matched != nullptr ? posting.matched->content : Bytes();
  const std::size_t size = std::min(buffer.size(), content.size());
  world_.require(same(buffer.subspan(size), posting.before.subspan(size)),
                 "promise 4: receive {} was written past its message", posting.id);
  if (status || status.error().code() == Errc::truncated) {
    const bool fits = content.size() <= buffer.size() || posting.kind != Receive::Kind::receive;
    world_.require(same(buffer.first(size), content.first(size)) && fits == status.has_value(),
                   "promises 2 and 4: receive {} is damaged", posting.id);
  }
  world_.require(std::ranges::count(buffer.first(size), std::byte(Scribble::handed_back)) == 0,
                 "promise 4: receive {} has bytes from after its message ended", posting.id);
}

void TagWorkload::check_error(const Posting& posting, const Error& error) {
  const Send* const send = posting.matched;
  const Party* const party = send != nullptr ? send->party : posting.from;
  bool excused = false;
  if (error.code() == Errc::truncated) {
    world_.count(Seen::truncations);
    excused = true;
  } else if (error.code() == Errc::timed_out) {
    excused = world_.now() >= posting.deadline;
  } else if (error.code() == Errc::cancelled) {
    excused = send != nullptr ? send->may_expire() || !is_safe(*party) : posting.cancelled;
  } else if (is_end_of_session(error.code()) || error.code() == Errc::stale_key) {
    excused = party != nullptr ? !is_safe(*party) : stopping_;
  }
  world_.require(excused, "promise 2: receive {} failed without cause: {}", posting.id,
                 error.detail());
  world_.require((error.outcome() == Outcome::not_delivered) == (send == nullptr),
                 "promise 1: receive {} failed with the wrong outcome", posting.id);
}

bool TagWorkload::awaits_peer(const Party& party) const {
  const auto is_directed = [&](const Posting& one) { return !one.ended && one.from == &party; };
  return std::ranges::any_of(postings_, is_directed) ||
         (party.session && !outbox_of(party).offers().empty());
}

/// Messages that were let through for a receive that did not take them may have used up the room.
bool TagWorkload::is_past_limits(const Send& refused) const {
  const Party& party = *refused.party;
  const auto is_permitted_copy = [&](const Send& one) {
    return one.party == &party && one.accepted && one.was_refused && one.is_long_copy() &&
           one.taker == nullptr;
  };
  std::size_t offers = 0;
  for ([[maybe_unused]] const Op& offer : outbox_of(party).offers()) {
    ++offers;
  }
  return offers >= std::size_t{3} * party.process->host().settings().queue_depth ||
         (refused.is_long_copy() && std::ranges::any_of(sends_, is_permitted_copy));
}

const char* TagWorkload::unfinished() const {
  for (const Posting& posting : postings_) {
    if (!posting.ended && (posting.may_expire() || posting.of_claim ||
                           (posting.from != nullptr && posting.from->down))) {
      return "a receive never ended";
    }
  }
  for (const Send& send : sends_) {
    const bool open = send.accepted && send.watched && !send.ended;
    if (open && (send.may_expire() || send.taker != nullptr || send.party->down)) {
      return "a tagged message never ended";
    }
    const auto expects = [&](const Posting& one) { return !one.ended && one.matches(send); };
    const bool is_gone = send.taker != nullptr || send.error || !is_safe(*send.party);
    if ((send.accepted || (send.waits_for_room && !is_past_limits(send))) && !is_gone &&
        std::ranges::any_of(postings_, expects)) {
      return "a tagged message never reached the receive that expects it";
    }
  }
  return nullptr;
}

void TagWorkload::check_all() const {
  for (const Posting& posting : postings_) {
    world_.require(posting.ended, "promise 1: receive {} never ended", posting.id);
    if (posting.matched != nullptr && !posting.of_claim) {
      check_order(posting);
    }
  }
  for (const Send& send : sends_) {
    world_.require(!send.accepted || !send.watched || send.ended,
                   "promise 1: tagged message {} never ended", send.id);
    world_.require(
        send.taker == nullptr || !send.error || send.error->outcome() != Outcome::not_delivered,
        "promise 1: tagged message {} came after \"not delivered\"", send.id);
    world_.require(!send.synchronous || !send.ended || send.error || send.taker != nullptr,
                   "promise 2: synchronous message {} succeeded with no receive", send.id);
  }
}

/// MPI's rule: a message overtakes none that the receive matches, and a receive none that the
/// message matches.
void TagWorkload::check_order(const Posting& posting) const {
  const Send& got = *posting.matched;
  for (const Send& earlier : sends_) {
    if (earlier.precedes(got) && posting.matches(earlier)) {
      const bool may_be_lost = earlier.may_expire() || !posting.session_was_safe;
      world_.require(earlier.taker != nullptr ? earlier.taker->id < posting.id : may_be_lost,
                     "promise 2: tagged message {} overtook {}", got.id, earlier.id);
    }
  }
  for (const Posting& earlier : postings_) {
    if (earlier.id < posting.id && !earlier.of_claim && earlier.matches(got)) {
      const bool may_have_failed = earlier.may_expire() || !posting.session_was_safe;
      world_.require(earlier.matched != nullptr ? !got.precedes(*earlier.matched) : may_have_failed,
                     "promise 2: receive {} overtook {}", posting.id, earlier.id);
    }
  }
}

}  // namespace railyard::sim
