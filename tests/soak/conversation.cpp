#include "soak/conversation.hpp"

#include <algorithm>
#include <iostream>

namespace railyard::soak {
namespace {

template <class T>
Status status_of(const Result<T>& result) {
  return result ? Status() : result.error();
}

}  // namespace

Conversation::Conversation(Node& node, const Worker& worker, std::string peer, std::uint64_t length,
                           Tally& tally)
    : peer_(std::move(peer)),
      left_(length),
      tally_(tally),
      slots_(node, (next_ & 1U) != 0),
      session_(must(worker.connect(peer_))) {
  const auto opened = session_.call(open_id, bytes_of(next_), [this](const Result<Message>& reply) {
    if (end(0, status_of(reply), Key::encoded_size)) {
      key_ = must(Key::decode(reply->payload()));
      stage_ = Stage::open;
    }
  });
  turns_[0].busy = opened.has_value();
  if (!opened) {
    fail(opened.error());
  }
}

bool Conversation::step() {
  for (std::size_t slot = 0; slot < slot_count; ++slot) {
    if (stage_ == Stage::open && left_ > 0 && !turns_[slot].busy) {
      start(slot);
    }
  }
  if (std::ranges::any_of(turns_, &Turn::busy)) {
    return true;
  }
  if (stage_ == Stage::open && left_ == 0) {
    // Its reply shows that the peer has had every message.
    turns_[0].busy = call(0).has_value();
    stage_ = turns_[0].busy ? Stage::checking : stage_;
  } else if (stage_ == Stage::checking) {
    session_.close();
    stage_ = Stage::closing;
  }
  const Status up = session_.status();
  if (up || turns_[0].busy) {
    return true;
  }
  if (stage_ != Stage::closing || up.error().code() != Errc::closed) {
    fail(up.error());
  }
  ++(stage_ == Stage::failed ? tally_.lost : tally_.finished);
  return false;
}

void Conversation::start(std::size_t slot) {
  constexpr std::array kinds = {&Conversation::send, &Conversation::call, &Conversation::put};
  Status started = random_() % 2 == 0 ? send_copy(slot) : Status();
  if (started) {
    const auto kind =
        turns_[slot].to_get_back ? &Conversation::get : kinds[random_() % kinds.size()];
    started = (this->*kind)(slot);
  }
  turns_[slot].busy = started.has_value();
  left_ -= started ? 1U : 0U;
  if (started.failed()) {
    fail(started.error());
  }
}

/// Nothing reports on it, and its bytes are overwritten at once.
Status Conversation::send_copy(std::size_t slot) {
  Status sent = session_.send(numbered_id, fill(slots_[slot], next_));
  next_ += sent ? 1U : 0U;
  return sent;
}

Status Conversation::send(std::size_t slot) {
  const Bytes payload = fill(slots_[slot], next_);
  const auto on_done = [this, slot, payload](const Status& sent) {
    end(slot, sent, payload.size());
  };
  return numbered(session_.send(numbered_id, payload, {.on_done = on_done}));
}

Status Conversation::call(std::size_t slot) {
  const auto on_reply = [this, slot, number = next_](const Result<Message>& reply) {
    if (end(slot, status_of(reply), size_for(number) + size_for(~number))) {
      require(holds(reply->payload(), ~number), "a reply was changed, or is another call's");
    }
  };
  return numbered(session_.call(numbered_id, fill(slots_[slot], next_), on_reply));
}

Status Conversation::put(std::size_t slot) {
  const Written written{.slot = slot, .earlier_puts = turns_[slot].puts, .number = random_()};
  fill(slots_[slot], written.number);
  const auto on_done = [this, slot, number = written.number](const Status& done) {
    end(slot, done, size_for(number));
    ++turns_[slot].puts;
    turns_[slot].to_get_back = number;
  };
  return status_of(
      session_.put(range(slot, written.number),
                   {.on_done = on_done, .notify = Notification{written_id, bytes_of(written)}}));
}

Status Conversation::get(std::size_t slot) {
  const std::uint64_t number = *turns_[slot].to_get_back;
  const MutableBytes room = slots_[slot].first(size_for(number));
  std::ranges::fill(room, std::byte{});
  const auto on_done = [this, slot, number, room](const Status& done) {
    turns_[slot].to_get_back.reset();
    if (end(slot, done, room.size())) {
      require(holds(room, number), "a get did not bring back what was put");
    }
  };
  return status_of(session_.get(range(slot, number), {.on_done = on_done}));
}

Range Conversation::range(std::size_t slot, std::uint64_t number) const {
  return {&slots_.region(), slot * slot_size, &key_, slot * slot_size, size_for(number)};
}

Status Conversation::numbered(const Result<OperationId>& accepted) {
  next_ += accepted ? 1U : 0U;
  return status_of(accepted);
}

bool Conversation::end(std::size_t slot, const Status& status, std::size_t bytes) {
  require(std::exchange(turns_[slot].busy, false), "an operation ended twice");
  if (!status) {
    fail(status.error());
    return false;
  }
  ++tally_.operations;
  ++tally_.turns[slot];
  tally_.bytes += bytes;
  return true;
}

/// An operation may fail only with its session. If that stays up, this conversation hangs.
void Conversation::fail(const Error& error) {
  if (std::exchange(stage_, Stage::failed) != Stage::failed) {
    std::cerr << "a session with " << peer_ << " failed: " << error.message() << '\n';
  }
}

}  // namespace railyard::soak
