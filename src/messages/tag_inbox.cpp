#include "messages/tag_inbox.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard {
namespace {

// This many cover a round trip, and leave the session's queue to the application.
constexpr unsigned most_gets = 64;
constexpr std::size_t most_remembered_asks = 64;

std::size_t cost_of_keeping(const Block& block) {
  return sizeof block + (block.home == Block::Home::heap ? block.capacity : block.size);
}

}  // namespace

void KeptMessage::Forget::operator()(KeptMessage* message) const {
  message->inbox->forget(*message);
}

Status TagInbox::set_source(std::uint32_t number) {
  if (is_over_) {
    return reason_for_end();
  }
  if (source_ != &own_source_ || users_ != 0 || !own_source_.directed.empty()) {
    return fail(Errc::invalid_argument,
                "the session has a source, a tagged message or a receive already; set its source "
                "once, in the accept handler or at the event `up`");
  }
  source_ = &receives_.source(number);
  ++source_->sessions;
  wake();
  return {};
}

void TagInbox::wake() {
  List<TagInbox, Dormant>::remove(*this);
  stream_.schedule();
}

[[gnu::noinline]] void TagInbox::on_offer(Tag tag, std::uint64_t data, Bytes body) {
  Decoder decoder(body);
  const auto offer = decoder.get<wire::TagOffer>();
  if (!decoder.ok() || offer_count_ >= wire::max_tag_offers) {
    listener().protocol_error("a tagged offer is malformed, or one too many");
    return;
  }
  if (KeptMessagePtr message = keep({this, tag, data, offer.size}, offer.key)) {
    message->offer = offer.operation;
    if (KeptMessage* const unexpected = receives_.on_offer(std::move(message))) {
      offers_.push_back(*unexpected);
      ++offer_count_;
    }
  }
}

/// If a receive has matched the offer already, its get finds the key gone.
void TagInbox::on_withdrawn(std::uint64_t operation) {
  for (KeptMessage& message : offers_) {
    if (message.offer == operation) {
      message.offer.reset();
      receives_.extract(message);
      return;
    }
  }
}

void TagInbox::on_extracted(KeptMessage& message) {
  if (List<KeptMessage>::is_listed(message)) {
    List<KeptMessage>::remove(message);
    // What the peer asked has probably been sent since, and would cost every later receive a look.
    if (--offer_count_ == 0 && List<TagInbox>::is_listed(*this)) {
      have_peer_ask_again();
    }
  }
}

KeptMessagePtr TagInbox::keep(const TagHeader& header, Bytes bytes) {
  BlockPtr block = stream_.worker().blocks()->take(sizeof(KeptMessage) + bytes.size());
  if (!block) {
    listener().abort(Errc::no_memory);
    return nullptr;
  }
  kept_bytes_ += cost_of_keeping(*block);
  stream_.worker().counters().unexpected_bytes.add(cost_of_keeping(*block));
  add_user();
  KeptMessagePtr message(::new (block->bytes().data()) KeptMessage);
  message->storage = block.release();
  message->inbox = this;
  message->source = source_;
  message->tag = header.tag;
  message->data = header.data;
  message->size = header.size;
  copy_bytes(message->bytes().data(), bytes);
  return message;
}

void TagInbox::forget(KeptMessage& message) {
  if (message.offer) {
    sender_.send_own(wire::RecordType::tag_taken, *message.offer, message.failure);
  }
  BlockPtr block(message.storage);
  std::destroy_at(&message);
  kept_bytes_ -= cost_of_keeping(*block);
  stream_.worker().counters().unexpected_bytes.subtract(cost_of_keeping(*block));
  block.reset();
  resume_if_room();
  drop_user();
}

/// The other half of the budget is for what is on its way when peers are paused. As in any budget,
/// a session leaves a margin of as much as it holds, up to an eighth.
bool TagInbox::fits(std::size_t margins) const {
  const std::size_t limit = stream_.worker().settings().receive_budget / 2;
  return stream_.worker().counters().unexpected_bytes.get() +
             margins * std::min(kept_bytes_, limit / 8) <=
         limit;
}

void TagInbox::on_unexpected() {
  if (flow_ == Flow::open && !fits(1)) {
    set_flow(Flow::must_pause);
  }
}

void TagInbox::resume_if_room() {
  if (flow_ == Flow::paused && (kept_bytes_ == 0 || fits(2))) {
    set_flow(Flow::must_resume);
  }
}

void TagInbox::set_flow(Flow flow) {
  flow_ = flow;
  withholds_credits_ = flow == Flow::must_pause || flow == Flow::pausing;
  if (flow == Flow::must_pause || flow == Flow::must_resume) {
    note_unsent();
  }
}

void TagInbox::release(unsigned credits) {
  if (withholds_credits_) {
    withheld_credits_ += credits;
  } else {
    stream_.release(credits);
  }
}

bool TagInbox::on_paused() {
  if (flow_ != Flow::pausing) {
    return false;
  }
  late_bytes_ = 0;
  set_flow(Flow::paused);
  stream_.release(std::exchange(withheld_credits_, 0));
  stream_.hasten_ack();
  resume_if_room();
  return true;
}

/// The word that the peer has paused overtakes the frames that the receiver is holding back.
[[gnu::noinline]] bool TagInbox::may_come_late(Bytes payload) {
  late_bytes_ +=
      record_length({.size = 0, .handler = 0, .type = wire::RecordType::tagged, .status = 0}) +
      payload.size();
  const bool allowed = late_bytes_ <= stream_.worker().settings().credits * wire::credit_size;
  if (!allowed) {
    listener().protocol_error("tagged messages came whole from a peer that had paused");
  }
  return allowed;
}

bool TagInbox::on_ask(Decoder& tags) {
  while (tags.rest().size() >= sizeof(Tag)) {
    const auto tag = tags.get<Tag>();
    if (receives_.expects(tag, *source_)) {
      permit(tag);
    } else if (std::ranges::find(asked_, tag) == asked_.end()) {
      if (asked_.size() < most_remembered_asks) {
        asked_.push_back(tag);
      } else {
        forgot_an_ask_ = true;
      }
      receives_.watch_filters(*this);
    }
  }
  return tags.rest().empty();
}

void TagInbox::on_posted(const TagMatcher::Filter& filter) {
  std::erase_if(asked_, [&](Tag tag) {
    const bool expected = filter.matches(tag, source_);
    if (expected) {
      permit(tag);
    }
    return expected;
  });
  if (forgot_an_ask_ && (filter.source == nullptr || filter.source == source_)) {
    have_peer_ask_again();
  } else if (asked_.empty() && !forgot_an_ask_) {
    List<TagInbox>::remove(*this);
  }
}

/// One that does not fit is asked for again, since any permit has the peer try all its sends.
void TagInbox::permit(Tag tag) {
  if (permits_.size() < wire::most_tags_in_a_frame) {
    permits_.push_back(tag);
  }
  owes_permits_ = true;
  note_unsent();
}

void TagInbox::have_peer_ask_again() {
  asked_.clear();
  forgot_an_ask_ = false;
  List<TagInbox>::remove(*this);
  owes_permits_ = true;
  note_unsent();
}

void TagInbox::note_unsent() {
  has_unsent_ = !is_over_;
  stream_.schedule();
}

void TagInbox::pump() {
  const bool pauses = flow_ == Flow::must_pause;
  if (pauses || flow_ == Flow::must_resume) {
    if (!stream_.send(wire::Kind::tag_pause, bytes_of(std::uint32_t{pauses}))) {
      return;
    }
    set_flow(pauses ? Flow::pausing : Flow::open);
  }
  if (owes_permits_ && stream_.send(wire::Kind::tag_permit, std::as_bytes(std::span(permits_)))) {
    owes_permits_ = false;
    permits_.clear();
  }
  has_unsent_ = owes_permits_;
}

void TagInbox::fetch(Receive& receive) {
  if (is_over_) {
    receives_.on_fetched(receive, reason_for_end());
  } else {
    to_fetch_.push_back(receive);
    stream_.schedule();
  }
}

void TagInbox::start_fetches() {
  const unsigned most = std::min(most_gets, (stream_.worker().settings().queue_depth + 1) / 2);
  while (!to_fetch_.empty() && gets_ < most && stream_.is_open()) {
    Receive& receive = *to_fetch_.front();
    const std::size_t size = std::min(receive.matched.size, receive.buffer.size());
    const Status started = size != 0 ? start_get(receive, size) : Status();
    if (!started && started.error().code() == Errc::no_memory) {
      stream_.serve_soon();  // Other operations or keys have to end first.
      return;
    }
    List<Receive>::remove(receive);
    if (size == 0 || !started) {
      receives_.on_fetched(receive, started);
    }
  }
}

Status TagInbox::start_get(Receive& receive, std::size_t size) {
  WorkerContext& worker = stream_.worker();
  const MutableBytes buffer = receive.buffer.first(size);
  const Result<Key> key = Key::decode(receive.message->bytes());
  if (!key) {
    return key.error();
  }
  const Result<DevicePlace> place = receive.on_device ? worker.locate(buffer) : DevicePlace();
  if (!place) {
    return place.error();
  }
  auto region = *place ? RegionCore::borrow(worker.shared_memory(), buffer, *place)
                       : RegionCore::on_demand(worker.shared_memory(), buffer, Rights::none);
  if (!region) {
    return region.error();
  }
  const Result<Op*> get =
      ops_.start_own(Transfer::Direction::get, {&*region, 0, &*key, 0, size},
                     [this, &receive](const Status& status) { on_got(receive, status); });
  if (!get) {
    return get.error();
  }
  ++gets_;
  receive.region = std::move(*region);
  receive.get = (*get)->id;
  (*get)->token = receive.token;
  // A short payload is not worth looking its key up.
  (*get)->transfer->frames_only =
      *place ? place->stages_message(size) : size <= small_message_size && !fields_of(*key).device;
  return {};
}

void TagInbox::on_got(Receive& receive, const Status& status) {
  --gets_;
  receive.get = OperationId::none;
  const bool withdrawn = !status && status.error().code() == Errc::bad_key;
  receives_.on_fetched(
      receive, withdrawn
                   ? Error(Errc::cancelled, "the sender gave the message up after it had matched")
                   : status);
  start_fetches();
}

void TagInbox::abandon(Receive& receive, const Error& reason) {
  if (receive.get == OperationId::none) {
    receives_.on_fetched(receive, reason);
  } else if (Op* const get = ops_.find(receive.get)) {
    ops_.fail(*get, reason);
  }
}

void TagInbox::clear() {
  is_over_ = true;
  has_unsent_ = false;
  List<TagInbox, Dormant>::remove(*this);
  List<TagInbox>::remove(*this);
  while (KeptMessage* const offer = offers_.front()) {
    receives_.extract(*offer);
  }
  while (Receive* const receive = to_fetch_.front()) {
    receives_.on_fetched(*receive, reason_for_end());
  }
  if (--source_->sessions == 0) {
    receives_.fail_all(*source_, reason_for_end());
  }
  if (users_ != 0) {
    kept_handle_ = handle_;
  }
}

}  // namespace railyard
