#include "session/receiver.hpp"

#include "base/errors.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// Enough pulls under way to cover a round trip.
constexpr std::size_t bytes_pulled_ahead = 4 * mib;
// Shorter waits for the budget are ordinary flow control.
constexpr auto stall_worth_a_warning = std::chrono::milliseconds(100);

}  // namespace

void Receiver::on_messages(const Arrival& arrival) {
  if (idle() && !nacks_.full() && session_.receive_account()->has_room(0)) [[likely]] {
    deliver_records(arrival.body());
    link_.release(arrival.credits);
    link_.set_delivered(link_.expected(), (arrival.flags & wire::flag::ack_now) != 0);
    if (session_.receiving()) {
      link_.open_short_way();
    }
  } else {
    hold(arrival, arrival.body());
  }
}

void Receiver::on_offer(const Arrival& arrival) {
  Decoder decoder(arrival.body());
  const auto offer = decoder.get<wire::Offer>();
  if (offer.record.size == 0 || offer.record.size > session_.host().settings().max_message_size) {
    session_.protocol_error("an offer is empty, or larger than max-message-size");
  } else if (Held* const held = hold(arrival, {})) {
    held->offer = offer;
    held->by_put = (arrival.flags & wire::flag::by_put) != 0;
  }
}

Receiver::Held* Receiver::hold(const Arrival& arrival, Bytes bytes) {
  Held* const held = waiting_.add(*session_.host().blocks(), bytes);
  if (held == nullptr) {
    session_.abort(Errc::no_memory);
    return nullptr;
  }
  held->number = arrival.number;
  held->credits = arrival.credits;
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
    session_.protocol_error("a message was filled that was not being pulled");
  }
}

void Receiver::on_withdrawn(const wire::Withdrawn& withdrawn) {
  if (Held* const held = find_pulled(withdrawn.number)) {
    held->withdrawn_for = errc_from_wire(withdrawn.error);
    held->fetch = Fetch::withdrawn;
  } else {
    session_.protocol_error("a message was withdrawn that was not being pulled");
  }
}

MutableBytes Receiver::place_chunk(const wire::Data& where, std::size_t size) {
  Held* const held = find_pulled(where.id);
  const bool fits = held != nullptr && within(where.offset, size, held->body->size);
  return fits ? held->body->bytes().subspan(where.offset, size) : MutableBytes{};
}

void Receiver::on_chunk(const Landing& landing) {
  Held* const held = find_pulled(landing.where.id);
  if (held == nullptr || landing.where.offset != held->fetched ||
      !within(held->fetched, landing.size, held->body->size)) {
    session_.protocol_error("bytes came that were not asked for");
    return;
  }
  held->has_hole = held->has_hole || landing.refusal;
  held->fetched += landing.size;
  if (held->fetched == held->body->size) {
    held->fetch = held->has_hole ? Fetch::withdrawn : Fetch::none;
  }
}

bool Receiver::advance() {
  for (std::size_t moved = 0; session_.receiving(); moved += wire::credit_size) {
    clear_waiting();
    Held* const held = cleared_.front();
    if (held != nullptr && moved >= Link::turn_size) {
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

/// Strictly in order, so that a later message's buffer can never keep an earlier one out.
void Receiver::clear_waiting() {
  while (Held* const held = waiting_.front()) {
    const std::size_t size = held->offer ? held->offer->record.size : 0;
    const bool readable = held->offer && held->offer->source.rights != 0;
    // A read is quick, and best made into the buffer that the last one has left in the cache.
    const bool far_enough =
        readable || assembling_ == 0 ? !cleared_.empty() : assembling_ >= bytes_pulled_ahead;
    if (far_enough || nacks_.full()) {
      return;
    }
    if (!make_room(*held)) {
      note_stall(size);
      return;
    }
    end_stall();
    if (held->offer) {
      held->fetch = readable ? Fetch::read : Fetch::ask;
      unasked_ += readable ? 0 : 1;
      assembling_ += size;
    }
    cleared_.push_back(*held);
  }
}

/// Gives an offer its buffer. Messages that came in a frame need room only if they are retained.
bool Receiver::make_room(Held& held) {
  Account& account = *session_.receive_account();
  if (!held.offer) {
    return account.has_room(0);
  }
  // Sessions take turns at the overdraft, or the one that has just had it would take it again.
  auto& queue = session_.host().overdraft_queue();
  const std::size_t size = held.offer->record.size;
  Charge charge = account.try_charge(size, queue.empty() || queue.front() == this);
  if (!charge) {
    if (account.used() == 0 && !linked()) {
      queue.push_back(*this);
    }
    return false;
  }
  held.body = session_.host().blocks()->take(size, std::move(charge));
  if (!held.body) {
    session_.abort(fail(Errc::no_memory, "no memory for a message of {}", format_size(size)));
  }
  return held.body != nullptr;
}

void Receiver::note_stall(std::size_t size) {
  SessionHost& host = session_.host();
  if (!cleared_.empty()) {
    return;  // It has only got as far ahead as it may.
  }
  if (!std::exchange(stalled_, true)) {
    link_.inbound().budget_stalls.add();
    host.counters().stalled_sessions.add();
    warns_at_ = host.loop().now() + stall_worth_a_warning;
  }
  if (host.loop().now() >= warns_at_ && host.may_warn_of_budget()) {
    warns_at_ = no_deadline;
    const Budget& budget = host.blocks()->receiving;
    log(LogLevel::warning,
        "worker {} holds back {} from {}: it has {} of messages retained or being assembled, {} of "
        "that from this session, and receive-budget is {}; release payloads sooner, or raise it",
        host.index(), size != 0 ? "a message of " + format_size(size) : "messages",
        session_.info().peer, format_size(budget.total()),
        format_size(session_.receive_account()->used()), format_size(budget.limit));
  }
}

void Receiver::end_stall() {
  unlink();
  if (std::exchange(stalled_, false)) {
    session_.host().counters().stalled_sessions.subtract();
  }
}

void Receiver::ask() {
  for (Held* held = cleared_.front(); unasked_ != 0 && session_.may_send();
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
    return link_.send(wire::Kind::pull, bytes_of(held.number));
  }
  if (!held.region) {
    auto region =
        RegionCore::on_demand(session_.host().shared_memory(), held.body->bytes(), Rights::write);
    if (!region) {
      session_.abort(region.error());
      return false;
    }
    held.region = std::move(*region);
  }
  return link_.send(wire::Kind::pull,
                    Encoder().put(held.number).append(held.region.key().encoded()).bytes());
}

/// The driver checks, after each slice, that the offer still stands.
std::size_t Receiver::read(Held& held) {
  const Path* const path = link_.paths().find(held.offer->lane);
  if (path != nullptr && !path->lane->capabilities().reads_unregistered) {
    session_.protocol_error("an offer names memory that only a region can give");
    return 0;
  }
  const MutableBytes rest = held.body->bytes().subspan(held.fetched);
  const std::size_t size = std::min(rest.size(), Link::turn_size);
  const auto source = path != nullptr && path->state != Path::State::closing
                          ? path->lane->import(held.offer->source, held.body->size)
                          : std::nullopt;
  auto state = pmd::CopyState::refused;
  if (source) {
    const pmd::Copy copy{rest.data(), 0, source->memory.address + held.fetched, source->memory.key,
                         size};
    state = path->lane->read({&copy, 1}, 0);
  }
  if (state == pmd::CopyState::done) {
    path->counters.rx_bytes.add(size);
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
  held.region = {};
  if (!held.offer) {
    deliver_records(held.bytes);
  } else if (held.fetch == Fetch::withdrawn) {
    session_.on_tombstone(held.offer->record.type, held.offer->call, held.withdrawn_for);
  } else {
    dispatch(held.offer->record, 0, held.offer->call, held.body->bytes(), held.body.get());
  }
  assembling_ -= held.body ? held.body->size : 0;
  link_.release(held.credits);
  Parcels<Held>::erase(held);
  note_delivered();
}

void Receiver::review_nacks() {
  if (nacks_.review()) {
    note_delivered();
  }
}

void Receiver::note_delivered() {
  const Held* const next = cleared_.empty() ? waiting_.front() : cleared_.front();
  link_.set_delivered(next != nullptr ? next->number : link_.expected(), true);
}

void Receiver::deliver_records(Bytes records) {
  const auto record =
      records.size() >= sizeof(wire::Record) ? load<wire::Record>(records.data()) : wire::Record{};
  if (record.type == wire::RecordType::message && record_length(record) == records.size()) {
    const auto message =
        Access::make<Message>(session_.handle(), records.subspan(sizeof record), nullptr);
    if (const auto failure = session_.on_message(record.handler, message)) [[unlikely]] {
      on_unhandled(record, 0, *failure);
    }
  } else {
    deliver_each(records);
  }
}

[[gnu::noinline]] void Receiver::deliver_each(Bytes records) {
  const std::byte* place = records.data();
  const std::byte* const end = place + records.size();
  for (std::uint16_t index = 0; place < end && session_.receiving(); ++index) {
    const auto left = static_cast<std::size_t>(end - place);
    const auto record = left >= sizeof(wire::Record) ? load<wire::Record>(place) : wire::Record{};
    const std::size_t length = record_length(record);
    if (length > left) [[unlikely]] {
      session_.protocol_error("a message runs past the end of its frame");
      return;
    }
    const auto call =
        wire::has_call_number(record.type) ? load<std::uint64_t>(place + sizeof record) : 0;
    dispatch(record, index, call, {place + length - record.size, record.size}, nullptr);
    place += std::min(round_up(length, 8), left);
  }
}

inline void Receiver::dispatch(const wire::Record& record, std::uint16_t index, std::uint64_t call,
                               Bytes payload, Block* block) {
  const auto message = Access::make<Message>(session_.handle(), payload, block);
  const bool watched = (record.status & wire::Record::watched) != 0;
  if (record.type == wire::RecordType::message) [[likely]] {
    if (const auto failure = session_.on_message(record.handler, message)) [[unlikely]] {
      on_unhandled(record, index, *failure);
    }
  } else if (record.type == wire::RecordType::call) {
    session_.on_call(record.handler, call, message);
  } else if (record.type == wire::RecordType::reply) {
    if (!session_.on_reply(call, watched ? 0 : record.status, message) && watched) {
      on_unhandled(record, index, Errc::cancelled);
    }
  } else if (record.type == wire::RecordType::cancel) {
    session_.on_cancel(call);
  } else if (record.type != wire::RecordType::barrier) {
    session_.protocol_error("a message is of an unknown type");
  } else if (watched && missed_) {
    const auto [handler, reason] = *std::exchange(missed_, std::nullopt);
    on_unhandled({0, handler, record.type, record.status}, index, reason);
  }
}

[[gnu::noinline]] void Receiver::on_unhandled(wire::Record record, std::uint16_t index,
                                              Errc reason) {
  if ((record.status & wire::Record::watched) != 0) {
    const std::uint32_t frame = cleared_.empty() ? link_.expected() - 1 : cleared_.front()->number;
    nacks_.add({frame, index, record.handler, record.type, static_cast<std::uint8_t>(reason)});
  } else if (!missed_) {
    missed_.emplace(record.handler, reason);
  }
}

void Receiver::clear() {
  cleared_.clear();
  waiting_.clear();
  assembling_ = 0;
  unasked_ = 0;
  end_stall();
  nacks_.clear();
}

}  // namespace railyard
