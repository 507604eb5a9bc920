#include "receives.hpp"

#include <algorithm>

namespace railyard::ofi {
namespace {

fi_cq_tagged_entry entry_for(const Envelope& envelope) {
  return {.op_context = nullptr,
          .flags = (envelope.data & has_data_bit) != 0 ? FI_REMOTE_CQ_DATA : 0,
          .len = envelope.size,
          .buf = nullptr,
          .data = envelope.data % has_data_bit,
          .tag = envelope.tag & ~untagged_bit};
}

}  // namespace

ssize_t Receives::start(const Receive& receive) {
  const Operation operation = receive.operation;
  const bool is_tagged = operation.has(FI_TAGGED);
  Record record{operation, receive.buffer,
                is_tagged ? TagFilter{receive.tag & ~untagged_bit, ~receive.ignore | untagged_bit}
                          : TagFilter{untagged_bit}};
  if (operation.has(FI_CLAIM) && !operation.has(FI_PEEK)) {
    return take_claimed(record);
  }
  if ((receive.tag & ~receive.ignore & untagged_bit) != 0 ||
      (operation.has(FI_DISCARD) && !operation.has(FI_PEEK))) {
    return -FI_EINVAL;
  }
  if (is_directed_ && receive.from != FI_ADDR_UNSPEC) {
    if (operation.has(FI_MULTI_RECV)) {
      return -FI_EOPNOTSUPP;  // It would hold up the receives for other sources.
    }
    // Without a session, nothing would tell that the peer has gone.
    record.from = peers_.reach(receive.from);
    if (record.from == nullptr) {
      return -FI_EINVAL;
    }
    record.filter.source = record.from->source;
  }
  if (operation.has(FI_PEEK)) {
    peek(record);
  } else if (!is_tagged && has_multi_receive_) {
    remember(record, waiting_);
  } else {
    post(remember(record, posted_));
  }
  return 0;
}

inline Receives::Records::iterator Receives::remember(const Record& record, Records& list) {
  if (spare_.empty()) {
    return list.insert(list.end(), record);
  }
  const auto reused = spare_.begin();
  *reused = record;
  list.splice(list.end(), spare_, reused);
  return reused;
}

void Receives::post(Records::iterator record) {
  has_multi_receive_ = has_multi_receive_ || record->operation.has(FI_MULTI_RECV);
  // From a lost peer, only what has arrived already can be received.
  const bool is_lost = record->from != nullptr && record->from->loss;
  const Result<ReceiveId> posted =
      worker_.receive(record->filter, record->buffer,
                      [this, record](const Status& status, const Envelope& envelope) {
                        on_done(record, status, envelope);
                      },
                      {.deadline = is_lost ? Deadline{} : no_deadline, .on_host = on_host_});
  if (posted) [[likely]] {
    record->id = *posted;
  } else {
    on_done(record, posted.error(), {});
  }
}

[[gnu::noinline]] void Receives::on_done(Records::iterator record, const Status& status,
                                         const Envelope& envelope) {
  fi_cq_tagged_entry entry = entry_for(envelope);
  entry.buf = record->buffer.data();
  entry.len = std::min(envelope.size, record->buffer.size());
  record->buffer = record->buffer.subspan(entry.len);
  const bool is_multi = record->operation.has(FI_MULTI_RECV);
  const bool goes_on = is_multi && status && !record->is_cancelled && !record->buffer.empty() &&
                       record->buffer.size() >= min_multi_receive;
  entry.flags |= is_multi && !goes_on ? FI_MULTI_RECV : 0;
  if (status) [[likely]] {
    completions_.succeed(record->operation, entry);
  } else {
    fail(*record, status.error(), entry, envelope.size - entry.len);
  }
  if (goes_on) {
    post(record);
    return;
  }
  spare_.splice(spare_.begin(), posted_, record);
  has_multi_receive_ = has_multi_receive_ && !is_multi;
  while (!has_multi_receive_ && !waiting_.empty()) {
    const auto next = waiting_.begin();
    posted_.splice(posted_.end(), waiting_, next);
    post(next);
  }
}

[[gnu::noinline]] void Receives::fail(const Record& record, const Error& error,
                                      const fi_cq_tagged_entry& entry, std::size_t overflow) {
  Peer* const peer = record.from;
  const bool is_lost = peer != nullptr && peer->loss && error.code() == Errc::timed_out;
  if (peer != nullptr) {
    peer->on_error_entry();
  }
  completions_.fail(record.operation, is_lost ? *peer->loss : error, entry, overflow);
}

[[gnu::noinline]] void Receives::peek(const Record& record) {
  // A record is too long for a callback to hold without allocating.
  const auto kept = remember(record, peeks_);
  const auto on_probed = [this, kept](const Status& status, const Envelope& envelope) {
    on_peeked(*kept, status, envelope);
    spare_.splice(spare_.begin(), peeks_, kept);
  };
  const auto on_claimed = [this, kept, on_probed](Result<ClaimedMessage> claimed) {
    const Operation operation = kept->operation;
    on_probed(claimed ? Status() : claimed.error(), claimed ? claimed->envelope() : Envelope{});
    if (claimed && !operation.has(FI_DISCARD)) {
      claims_[operation.context] = std::move(*claimed);
    }
  };
  const ReceiveOptions at_once{.deadline = {}};
  const Result<ReceiveId> posted = record.operation.has(FI_CLAIM | FI_DISCARD)
                                       ? worker_.claim(record.filter, on_claimed, at_once)
                                       : worker_.probe(record.filter, on_probed, at_once);
  if (!posted) {
    on_probed(posted.error(), {});
  }
}

/// A peer that has closed its endpoint has no message, while one that is lost is an error.
void Receives::on_peeked(const Record& record, const Status& status, const Envelope& envelope) {
  if (status) {
    completions_.succeed(record.operation, entry_for(envelope));
    return;
  }
  const Error& cause =
      record.from != nullptr && record.from->loss ? *record.from->loss : status.error();
  if (cause.code() == Errc::timed_out || is_orderly(cause)) {
    completions_.fail(record.operation, FI_ENOMSG, {});
  } else {
    fail(record, cause, {}, 0);
  }
}

[[gnu::noinline]] ssize_t Receives::take_claimed(const Record& record) {
  auto claim = claims_.extract(record.operation.context);
  if (!claim) {
    return -FI_EINVAL;
  }
  ClaimedMessage& message = claim.mapped();
  if (record.operation.has(FI_DISCARD)) {
    completions_.succeed(record.operation, entry_for(message.envelope()));
    return 0;
  }
  const auto kept = remember(record, posted_);
  const auto finish = [this, kept](const Status& status, const Envelope& envelope) {
    on_done(kept, status, envelope);
  };
  if (const auto posted = message.receive(record.buffer, finish, {.on_host = on_host_}); !posted) {
    finish(posted.error(), {});
  }
  return 0;
}

ssize_t Receives::cancel(const void* context) {
  const auto is_it = [context](const Record& record) {
    return record.operation.context == context;
  };
  if (const auto found = std::ranges::find_if(posted_, is_it); found != posted_.end()) {
    found->is_cancelled = true;
    worker_.cancel(found->id);
    return 0;
  }
  if (const auto found = std::ranges::find_if(waiting_, is_it); found != waiting_.end()) {
    fi_cq_tagged_entry entry{};
    entry.flags = found->operation.flags & FI_MULTI_RECV;
    completions_.fail(found->operation, Errc::cancelled, entry);
    waiting_.erase(found);
    return 0;
  }
  return -FI_ENOENT;
}

}  // namespace railyard::ofi
