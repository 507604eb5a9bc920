#include "messages/receiver.hpp"

#include "base/errors.hpp"
#include "base/log.hpp"

namespace railyard {
namespace {

// This keeps enough pulls under way to cover a round trip.
constexpr std::size_t bytes_pulled_ahead = 4 * mib;
// Shorter waits for the budget are ordinary flow control.
constexpr auto stall_worth_a_warning = std::chrono::milliseconds(100);

}  // namespace

Receiver::Receiver(Stream& stream, Dispatcher& dispatcher, ReceiveBudget& budget)
    : stream_(stream),
      dispatcher_(dispatcher),
      account_(std::make_shared<Account>(worker().blocks(), worker().blocks()->receiving)),
      budget_(budget) {}

[[gnu::flatten]] void Receiver::on_messages(Bytes records) {
  if (stream_.is_open() && idle() && !dispatcher_.nacks().full() &&
      !dispatcher_.tags().withholds_credits() && (account_->used() == 0 || account_->has_room(0)))
      [[likely]] {
    stream_.release(credits_for(records.size()));
    dispatcher_.deliver(records, stream_.expected() - 1);
    stream_.set_delivered(stream_.expected());
  } else if (stream_.is_open()) {
    hold(records, credits_for(records.size()));
  } else if (!stream_.is_closed()) {
    stream_.listener().protocol_error("a message came before the greeting");
  }
}

void Receiver::on_offer(const Arrival& arrival) {
  Decoder decoder(arrival.body);
  const auto offer = decoder.get<wire::Offer>();
  if (offer.record.size == 0 || offer.record.size > worker().settings().max_message_size) {
    stream_.listener().protocol_error("an offer is empty, or larger than max-message-size");
  } else if (Held* const held = hold({}, arrival.credits)) {
    held->offer = offer;
    held->by_put = (arrival.flags & wire::flag::by_put) != 0;
  }
}

/// Keeps the frame whose turn has just come.
[[gnu::noinline]] Receiver::Held* Receiver::hold(Bytes bytes, unsigned credits) {
  stream_.schedule();
  Held* const held = waiting_.add(*worker().blocks(), bytes);
  if (held == nullptr) {
    stream_.listener().abort(Errc::no_memory);
    return nullptr;
  }
  held->number = stream_.expected() - 1;
  held->credits = credits;
  return held;
}

Receiver::Held* Receiver::find_pulled(std::uint64_t number) {
  Held* held = cleared_.front();
  while (held != nullptr && held->number != number) {
    held = cleared_.next(*held);
  }
  return held != nullptr && held->fetch == Fetch::pull ? held : nullptr;
}

void Receiver::on_filled(std::uint32_t number) {
  if (Held* const held = find_pulled(number); held != nullptr && held->by_put) {
    held->fetch = Fetch::none;
  } else {
    stream_.listener().protocol_error("a message was filled that was not being pulled");
  }
}

void Receiver::on_withdrawn(const wire::Withdrawn& withdrawn) {
  if (Held* const held = find_pulled(withdrawn.number)) {
    held->withdrawn_for = errc_from_wire(withdrawn.error);
    held->fetch = Fetch::withdrawn;
  } else {
    stream_.listener().protocol_error("a message was withdrawn that was not being pulled");
  }
}

MutableBytes Receiver::place(const DataFrame& chunk) {
  Held* const held = find_pulled(chunk.where.id);
  if (held == nullptr || chunk.size == 0 ||
      !within(chunk.where.offset, chunk.size, held->body->size)) {
    stream_.listener().protocol_error("bytes came that were not asked for");
    return {};
  }
  return held->body->bytes().subspan(chunk.where.offset, chunk.size);
}

void Receiver::on_chunk(const DataFrame& chunk) {
  stream_.release(chunk.credits);
  Held* const held = find_pulled(chunk.where.id);
  if (held == nullptr || chunk.where.offset != held->fetched ||
      !within(held->fetched, chunk.size, held->body->size)) {
    stream_.listener().protocol_error("bytes came that were not asked for");
    return;
  }
  held->has_hole = held->has_hole || chunk.refusal;
  held->fetched += chunk.size;
  if (held->fetched == held->body->size) {
    held->fetch = held->has_hole ? Fetch::withdrawn : Fetch::none;
  }
}

bool Receiver::advance() {
  if (dispatcher_.nacks().review()) {
    note_delivered();
  }
  for (std::size_t moved = 0; stream_.is_open(); moved += wire::credit_size) {
    clear_waiting();
    Held* const held = cleared_.front();
    if (held != nullptr && moved >= Stream::quantum) {
      ask();
      return true;
    }
    if (held != nullptr && held->fetch == Fetch::read) {
      moved += read(*held);
      if (held->fetch == Fetch::read) {
        continue;
      }
    }
    if (held == nullptr || held->fetch == Fetch::ask || held->fetch == Fetch::pull) {
      ask();
      break;
    }
    deliver(*held);
  }
  return false;
}

/// Lets frames in strictly in order, so that a later message's buffer can never keep an earlier one
/// out.
void Receiver::clear_waiting() {
  while (Held* const held = waiting_.front()) {
    const std::size_t size = held->offer ? held->offer->record.size : 0;
    const pmd::Lane* const driver = driver_for(*held);
    const pmd::SameHost* const host =
        driver != nullptr ? driver->capabilities().same_host : nullptr;
    held->by_read = host != nullptr ? host->prefers_read(size) : driver != nullptr;
    // A read is quick, and best made into the buffer that the last one has left in the cache.
    const bool far_enough =
        held->by_read || assembling_ == 0 ? !cleared_.empty() : assembling_ >= bytes_pulled_ahead;
    if (far_enough || dispatcher_.nacks().full()) {
      return;
    }
    if (!make_room(*held)) {
      note_stall(size);
      return;
    }
    end_stall();
    if (held->offer) {
      held->fetch = held->by_read ? Fetch::read : Fetch::ask;
      unasked_ += held->by_read ? 0 : 1;
      assembling_ += size;
    }
    fetch_began_ = cleared_.empty() ? worker().loop().now() : fetch_began_;
    cleared_.push_back(*held);
  }
}

/// The driver through which an offered payload can be read, or null.
pmd::Lane* Receiver::driver_for(const Held& held) const {
  const bool exposed = held.offer && held.offer->source.rights != 0;
  const LaneState* const lane = exposed ? stream_.lanes().find(held.offer->lane) : nullptr;
  return lane != nullptr && lane->state != LaneState::State::closing ? lane->driver : nullptr;
}

/// Gives an offer its buffer. Messages that came in a frame need room only if they are retained.
bool Receiver::make_room(Held& held) {
  if (!held.offer) {
    return account_->has_room(0);
  }
  // Sessions take turns at the overdraft, or the one that has just had it would take it again.
  auto& queue = budget_.overdraft_queue;
  const std::size_t size = held.offer->record.size;
  Charge charge = account_->try_charge(size, queue.empty() || queue.front() == this);
  if (!charge) {
    if (account_->used() == 0 && !linked()) {
      queue.push_back(*this);
    }
    return false;
  }
  if (held.by_put) {
    auto landing = budget_.landings.take(worker(), *this, size);
    if (!landing) {
      stream_.listener().abort(landing.error());
      return false;
    }
    held.landing = std::move(*landing);
    held.body = held.landing->block.lend(size, std::move(charge));
    return true;
  }
  held.body = worker().blocks()->take(size, std::move(charge));
  if (!held.body) {
    stream_.listener().abort(
        fail(Errc::no_memory, "no memory for a message of {}", format_size(size)));
  }
  return held.body != nullptr;
}

void Receiver::note_stall(std::size_t size) {
  if (!cleared_.empty()) {
    return;  // It has only got as far ahead as it may.
  }
  if (!std::exchange(stalled_, true)) {
    stream_.inbound().budget_stalls.add();
    worker().counters().stalled_sessions.add();
    warns_at_ = worker().loop().now() + stall_worth_a_warning;
  }
  if (worker().loop().now() >= std::max(warns_at_, budget_.next_warning)) {
    warns_at_ = no_deadline;
    budget_.next_warning = worker().loop().now() + std::chrono::seconds(1);
    const Budget& budget = worker().blocks()->receiving;
    log(LogLevel::warning,
        "worker {} holds back {} from {}: it has {} of messages retained or being assembled, {} of "
        "that from this session, and receive-budget is {}; release payloads sooner, or raise it",
        worker().index(), size != 0 ? "a message of " + format_size(size) : "messages",
        stream_.listener().info().peer, format_size(budget.total()), format_size(account_->used()),
        format_size(budget.limit));
  }
}

void Receiver::end_stall() {
  unlink();
  if (std::exchange(stalled_, false)) {
    worker().counters().stalled_sessions.subtract();
  }
}

void Receiver::ask() {
  for (Held* held = cleared_.front(); unasked_ != 0 && stream_.may_send();
       held = cleared_.next(*held)) {
    if (held->fetch == Fetch::ask) {
      if (!send_pull(*held)) {
        return;
      }
      held->fetch = Fetch::pull;
      --unasked_;
    }
  }
}

bool Receiver::send_pull(Held& held) {
  if (!held.by_put) {
    return stream_.send(wire::Kind::pull, bytes_of(held.number));
  }
  return stream_.send(
      wire::Kind::pull,
      Encoder().put(held.number).append(held.landing->region.key().encoded()).bytes());
}

/// The driver checks, after each slice, that the offer still stands.
std::size_t Receiver::read(Held& held) {
  pmd::Lane* const driver = driver_for(held);
  if (driver != nullptr && !driver->capabilities().same_host) {
    stream_.listener().protocol_error("an offer names memory that only a region can give");
    return 0;
  }
  const MutableBytes rest = held.body->bytes().subspan(held.fetched);
  const std::size_t size = std::min(rest.size(), Stream::quantum);
  const auto source =
      driver != nullptr ? driver->import(held.offer->source, held.body->size) : std::nullopt;
  auto state = pmd::CopyState::refused;
  if (source) {
    const pmd::Copy copy{rest.data(), 0, source->memory.address + held.fetched, source->memory.key,
                         size};
    state = driver->read({&copy, 1}, 0);
  }
  if (state == pmd::CopyState::done) {
    stream_.lanes().find(held.offer->lane)->counters.rx_bytes.add(size);
    held.fetched += size;
    held.fetch = size == rest.size() ? Fetch::none : Fetch::read;
  } else {
    held.fetched = 0;
    held.fetch = Fetch::ask;
    ++unasked_;
  }
  return size;
}

void Receiver::deliver(Held& held) {
  // A write of a message that was withdrawn may yet land, unless its registration goes.
  if (auto landing = std::move(held.landing); landing && held.fetch != Fetch::withdrawn) {
    budget_.landings.keep(std::move(landing));
  }
  const Deadline began = std::exchange(fetch_began_, worker().loop().now());
  if (!held.offer) {
    dispatcher_.deliver(held.bytes, held.number);
  } else if (held.fetch == Fetch::withdrawn) {
    dispatcher_.on_withdrawn(*held.offer, held.withdrawn_for);
  } else {
    if (pmd::Lane* const driver = driver_for(held); driver && driver->capabilities().same_host) {
      driver->capabilities().same_host->note_fetch(held.body->size, held.by_read,
                                                   fetch_began_ - began);
    }
    dispatcher_.deliver(*held.offer, held.number, *held.body);
  }
  assembling_ -= held.body ? held.body->size : 0;
  dispatcher_.tags().release(held.credits);
  FrameList<Held>::erase(held);
  note_delivered();
}

void Receiver::note_delivered() {
  const Held* const next = cleared_.empty() ? waiting_.front() : cleared_.front();
  stream_.set_delivered(next != nullptr ? next->number : stream_.expected());
  stream_.hasten_ack();
}

void Receiver::clear() {
  cleared_.clear();
  waiting_.clear();
  budget_.landings.drop_all_of(*this);
  assembling_ = 0;
  unasked_ = 0;
  end_stall();
  dispatcher_.clear();
}

}  // namespace railyard
