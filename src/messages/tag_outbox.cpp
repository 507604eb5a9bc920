#include "messages/tag_outbox.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_unsent_asks = 65536;

}  // namespace

Result<std::shared_ptr<Region>> lend_payload(const WorkerContext& worker, Bytes payload,
                                             const DevicePlace& place) {
  const MutableBytes lent(const_cast<std::byte*>(payload.data()), payload.size());  // Only read.
  auto region = RegionCore::on_demand(worker.shared_memory(), lent, Rights::read, place);
  if (!region) {
    return region.error();
  }
  return std::make_shared<Region>(std::move(*region));
}

Result<Charge> TagOutbox::admit(const SendRequest& request) {
  const SessionSettings& settings = stream_.worker().settings();
  if (settings.backlog != 0) {
    return Charge();  // The application has asked to queue instead.
  }
  const bool small = request.size <= small_message_size;
  const bool goes_whole = small && request.type == wire::RecordType::tagged && !is_paused();
  const bool is_charged = !small && !request.has_callback();
  const bool fits = (goes_whole || count_.get() < settings.queue_depth) &&
                    ops_.extra_count() <= settings.operations;
  if (fits && !is_charged) {
    return Charge();
  }
  const Tag tag = request.call;
  const std::lock_guard lock(mutex_);
  if (Charge charge = fits ? try_charge(request.size) : Charge()) {
    return charge;
  }
  const bool is_permitted = has_room_for_permitted() && permits_.contains(tag);
  if (is_permitted) {
    if (Charge charge = is_charged ? try_charge_permitted(request.size) : Charge();
        charge || !is_charged) {
      permits_.erase(tag);
      return charge;
    }
    permitted_bytes_ = std::min(request.size, permitted_bytes_.value_or(SIZE_MAX));
  }
  wanted_bytes_ = is_charged ? request.size : 0;
  bool is_news = !owes_writable_.exchange(true);
  if (!is_permitted && std::exchange(last_asked_, tag) != tag &&
      to_ask_.size() < most_unsent_asks) {
    to_ask_.insert(tag);
    is_news = !has_unsent_.exchange(true) || is_news;
  }
  if (is_news) {
    stream_.worker().loop().mailbox().post(
        [session = Ref<>(stream_.listener()), this] { stream_.schedule(); });
  }
  return Error(Errc::try_again);
}

/// Unexpected offers can reach twice the depth, since a full queue may follow the last admitted.
/// A permit reserves no receive, so permitted offers may wait for ever too, and need a limit.
bool TagOutbox::has_room_for_permitted() const {
  return count_.get() < std::size_t{3} * stream_.worker().settings().queue_depth;
}

/// It never takes the overdraft, which other messages rely on to get through.
Charge TagOutbox::try_charge(std::size_t size) {
  if (!account_) {
    const std::shared_ptr<BlockPool>& blocks = stream_.worker().blocks();
    account_ = std::make_shared<Account>(blocks, blocks->sending);
  }
  return account_->try_charge(size, false);
}

/// The receive may be gone when the offer arrives, so this copy too may stay for ever, and must not
/// hold the session's account or the overdraft. One at a time may exceed the budget instead.
Charge TagOutbox::try_charge_permitted(std::size_t size) {
  if (!permitted_account_) {
    const std::shared_ptr<BlockPool>& blocks = stream_.worker().blocks();
    permitted_account_ = std::make_shared<Account>(blocks, blocks->sending);
  }
  return permitted_account_->used() == 0 ? permitted_account_->charge(size)
                                         : permitted_account_->try_charge(size, false);
}

void TagOutbox::add(Op& op) {
  op.reached_peer = true;
  op.stage = Stage::sent;
  offers_.push_back(op);
  count_.add();
  ops_.add_load(-1);
}

void TagOutbox::remove(Op& op) {
  List<Op>::remove(op);
  count_.subtract();
  ops_.add_load(1);
}

bool TagOutbox::on_pause(bool paused) {
  if (owes_paused_ || paused_.exchange(paused) == paused) {
    return false;
  }
  owes_paused_ = paused;
  has_news_ = has_news_ || !paused;
  if (paused) {
    has_unsent_ = true;
  }
  return true;
}

bool TagOutbox::on_permit(Decoder& tags) {
  const std::lock_guard lock(mutex_);
  if (permits_.size() > wire::most_tags_in_a_frame) {
    permits_.clear();  // A send that still wants one asks again.
  }
  while (tags.rest().size() >= sizeof(Tag)) {
    permits_.insert(tags.get<Tag>());
  }
  last_asked_.reset();
  has_news_ = true;
  return tags.rest().empty();
}

void TagOutbox::pump() {
  owes_paused_ = owes_paused_ && !stream_.send(wire::Kind::tag_paused);
  const std::lock_guard lock(mutex_);
  while (!to_ask_.empty()) {
    const std::size_t size = std::min(to_ask_.size(), wire::most_tags_in_a_frame) * sizeof(Tag);
    const Stream::Room room = stream_.begin(wire::Kind::tag_ask, size);
    if (!room) {
      break;
    }
    for (std::size_t offset = 0; offset < size; offset += sizeof(Tag)) {
      store(room.body + offset, to_ask_.extract(to_ask_.begin()).value());
    }
    stream_.commit(room, wire::Kind::tag_ask, size);
  }
  has_unsent_ = owes_paused_ || !to_ask_.empty();
}

bool TagOutbox::take_writable() {
  const SessionSettings& settings = stream_.worker().settings();
  const std::lock_guard lock(mutex_);
  if (permitted_bytes_ && try_charge_permitted(*permitted_bytes_)) {
    permitted_bytes_.reset();
    has_news_ = true;
  }
  // Waiting for half the depth gives the application room for more than one message.
  const bool writable =
      (has_news_ && has_room_for_permitted()) ||
      (count_.get() <= settings.queue_depth / 2 && ops_.extra_count() < settings.operations &&
       (wanted_bytes_ == 0 || try_charge(wanted_bytes_)));
  has_news_ = has_news_ && !writable;
  return writable && owes_writable_.exchange(false);
}

}  // namespace railyard
