#include "messages/offers.hpp"

#include <algorithm>

#include "base/access.hpp"
#include "messages/records.hpp"
#include "rails/topology.hpp"

namespace railyard {

std::uint8_t Offers::flags_for(const Op& op) const {
  const LaneState* const lane = stream_.lanes().primary();
  const std::size_t length = record_length(op.record);
  return lane != nullptr && length > stream_.longest_body() && length <= lane->longest_body()
             ? wire::flag::credit_request
             : 0;
}

bool Offers::send(Op& op) {
  const Stream::Room room = stream_.begin(wire::Kind::offer, sizeof(wire::Offer));
  if (!room) {
    return false;
  }
  const LaneState& lane = *stream_.lanes().primary();
  const auto source = op.goes_by_put() ? std::nullopt : op.lend(lane, op.payload);
  store(room.body, wire::Offer{op.record, op.call, source.value_or(pmd::RemoteMemory{}), lane.id});
  lane.counters.tx_bytes.add(source ? op.payload.size() : 0);  // The peer will read it unseen.
  offered_.push_back(op);
  std::uint8_t flags = flags_for(op);
  if (op.goes_by_put()) {
    if (unfilled_++ == 0) {
      by_put_.fill(stream_.last_delivered());
    }
    std::ranges::rotate(by_put_, by_put_.begin() + 1);
    by_put_.back() = stream_.next_number();
    flags = wire::flag::by_put;
  }
  stream_.commit(room, wire::Kind::offer, sizeof(wire::Offer), flags, 1);
  reserve_for_chunks();
  return true;
}

/// What waits behind an offer keeps its credits at the receiver, and would leave the offer's bytes
/// only a few for each round trip. A put is itself a request, so `lets_pass` looks after that.
void Offers::reserve_for_chunks() {
  reserves_half_ = !(offered_.empty() && pulled_.empty()) && unfilled_ == 0;
  stream_.reserve_half(reserves_half_);
}

void Offers::send_endings() {
  reserve_for_chunks();
  for (; !endings_.empty(); endings_.pop_back()) {
    const auto [offer, error] = endings_.back();
    const wire::Withdrawn withdrawn{offer, static_cast<std::uint32_t>(error.value_or(Errc{}))};
    if (error ? !stream_.send(wire::Kind::withdrawn, bytes_of(withdrawn))
              : !stream_.send(wire::Kind::filled, bytes_of(offer))) {
      return;
    }
  }
}

bool Offers::send_chunks() {
  std::size_t moved = 0;
  while (Op* const op = pulled_.front()) {
    if (moved >= Stream::quantum) {
      return true;
    }
    std::optional<KeyTable::Reader> guard;
    if (!ops_.may_touch(*op, guard)) {
      continue;
    }
    const wire::Data where{.id = op->frame_number, .offset = op->streamed, .segment = 0, .key = {}};
    const auto sent = stream_.send_data(wire::Kind::chunk, where,
                                        {op->payload.subspan(op->streamed), op}, {op->numa_node});
    if (!sent) {
      break;
    }
    stream_.uncount(op->counted ? *sent : 0);
    moved += *sent;
    op->streamed += *sent;
    if (op->streamed == op->payload.size()) {
      List<Op, OnOffer>::remove(*op);
    }
  }
  return false;
}

bool Offers::on_pull(std::uint32_t number, Bytes key) {
  for (Op& op : offered_) {
    if (op.frame_number == number && op.goes_by_put()) {
      const auto decoded = Key::decode(key);
      if (decoded) {
        fill(op, *decoded);
      }
      return decoded.has_value();
    }
    if (op.frame_number == number) {
      op.counted = std::exchange(op.exposed, false);
      op.pulled = true;
      op.numa_node =
          stream_.lanes().numa_node_by([&op] { return numa_node_of(op.payload.data()); });
      pulled_.push_back(op);
      return true;
    }
  }
  endings_.push_back({number, Errc::cancelled});
  return endings_.size() <= wire::max_credits;
}

void Offers::fill(Op& op, const Key& key) {
  List<Op, OnOffer>::remove(op);
  op.pulled = true;
  const auto put =
      ops_.start_own(Transfer::Direction::put, {&op.on_device, 0, &key, 0, op.payload.size()},
                     [this, offer = op.frame_number, id = op.id](const Status& status) {
                       on_filled(offer, id, status);
                     });
  if (!put) {
    on_filled(op.frame_number, op.id, put.error());
    return;
  }
  op.filler = (*put)->id;
  (*put)->token = op.token;
  (*put)->transfer->frames_only =
      Access::core(op.on_device)->place().stages_message(op.payload.size());
  (*put)->on_device = std::move(op.on_device);  // A cancelled message ends before its put.
}

void Offers::on_filled(std::uint32_t offer, OperationId message, const Status& status) {
  --unfilled_;
  Op* const op = ops_.find(message);
  if (status) {
    endings_.push_back({offer, op != nullptr ? std::nullopt : std::optional(Errc::cancelled)});
    return;
  }
  endings_.push_back({offer, status.error().code()});
  if (op != nullptr) {
    ops_.fail(*op, status.error());
  }
}

void Offers::abandon(Op& op) {
  // An offer that has not been pulled yet gets its tombstone when it is.
  if (op.pulled && List<Op, OnOffer>::is_listed(op)) {
    endings_.push_back({op.frame_number, op.error->code()});
  }
  if (op.goes_by_put() && List<Op, OnOffer>::is_listed(op)) {
    --unfilled_;
  } else if (Op* const put = ops_.find(op.filler)) {
    ops_.fail(*put, *op.error);
  }
}

}  // namespace railyard
