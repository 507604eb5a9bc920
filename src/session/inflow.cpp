// Bulk data. Its bytes land as they come, by any lane and in any order. A frame counts as received
// once its last byte has, and is accounted for in the order of its number.

#include "session/session_core.hpp"

namespace railyard {

static_assert(Link::slice_size <= Device::bounce_size);

/// Finds where the rest of the inflow belongs, and lets `move` fill as much of that as it can. The
/// place is looked up each time, since its operation may have ended or its key been revoked.
template <class Mover>
void SessionCore::pour(Path& path, const Mover& move) {
  const wire::Kind kind = path.inflow->kind;
  Landing& landing = path.inflow->landing;
  const wire::Data& where = landing.where;
  const auto fill = [&](KeyRange place) {
    if (place.region != nullptr && place.region->place() && landing.size != 0) [[unlikely]] {
      DeviceLease& bounce = path.inflow->bounce;
      auto taken = bounce ? bounce : deliveries_.take_bounce(place.region->place(), landing.size);
      if (!taken) {
        landing.refusal = taken.error().code();
        return;
      }
      bounce = std::move(*taken);
      place.bytes = {bounce.get(), landing.size};
    }
    landing.moved += move(place.bytes.subspan(landing.moved));
  };
  // A chunk lands in the library's own buffer, which nobody can take back.
  std::optional<KeyTable::Reader> keys;
  if (kind != wire::Kind::chunk) {
    keys.emplace(*host_->memory().keys, host_->index());
  }
  if (kind == wire::Kind::put) {
    if (const auto place = keys->open(where.key, where.offset, landing.size, Rights::write)) {
      fill(*place);
    } else {
      landing.refusal = place.error().code();
    }
  } else {
    const auto place = kind == wire::Kind::chunk
                           ? KeyRange{receiver_.place_chunk(where, landing.size), nullptr}
                           : initiator_.place_data(where, landing.size);
    if (!place) {
      landing.refusal = Errc::cancelled;
    } else if (place->bytes.empty()) {
      protocol_error("bytes came that were not asked for");
      return;
    } else {
      fill(*place);
    }
  }
  keys.reset();
  if (landing.refusal || landing.moved == landing.size) {
    end_inflow(path);
  }
}

[[gnu::noinline]] void SessionCore::begin_inflow(Path& path, const Arrival& arrival,
                                                 std::size_t tail_size) {
  Decoder decoder(arrival.body());
  const auto where = decoder.get<wire::Data>();
  const bool tombstone = (arrival.flags & wire::flag::tombstone) != 0;
  const std::uint64_t size = tombstone ? decoder.get<std::uint64_t>() : decoder.rest().size();
  const Bytes bytes = decoder.rest();
  if (!decoder.ok() || (tail_size != 0 && (tombstone || size != 0)) || size > Link::slice_size ||
      tail_size > Link::slice_size) {
    protocol_error("a data frame is malformed");
    return;
  }
  if (!accepts_data()) {
    return;
  }
  path.inflow = {arrival.number, arrival.kind, arrival.flags, {where, size + tail_size}};
  if (tombstone) {
    path.inflow->landing.refusal = Errc::cancelled;
    end_inflow(path);
  } else if (tail_size == 0) {
    pour(path, [bytes](MutableBytes place) {
      copy_bytes(place.data(), bytes);
      return bytes.size();
    });
  }
}

void SessionCore::on_tail(Path& path) {
  host_->note_activity();
  // Once a replay of the frame has come by another lane, its place may have a new owner.
  if (path.inflow && accepts_data() && !link_.has(path.inflow->number)) {
    pour(path, [&path](MutableBytes place) { return path.lane->receive_tail(place); });
  } else {
    path.inflow.reset();
    path.lane->skip_tail();
  }
}

void SessionCore::end_inflow(Path& path) {
  Path::Inflow inflow = *std::exchange(path.inflow, std::nullopt);
  if (inflow.bounce && !inflow.landing.refusal) [[unlikely]] {
    inflow.landing.delivery = deliveries_.add(inflow.landing.size);
    if (inflow.landing.delivery == nullptr) {
      return;
    }
    inflow.landing.delivery->bounce = std::move(inflow.bounce);
  }
  const Bytes landing = std::as_bytes(std::span(&inflow.landing, 1));
  schedule();
  link_.close_short_way();
  link_.on_traffic(path, 0);
  sequence({landing.data(), landing.size(), inflow.number,
            credits_for(sizeof(wire::Data) + inflow.landing.size), inflow.kind, inflow.flags});
  if ((inflow.flags & wire::flag::ack_now) != 0) {
    link_.ack_now();
  }
}

void SessionCore::on_landed(const Arrival& arrival) {
  Landing landing;
  std::memcpy(static_cast<void*>(&landing), arrival.bytes, sizeof landing);
  if (arrival.kind == wire::Kind::put) {
    target_.on_put(landing, (arrival.flags & wire::flag::last) != 0, arrival.credits);
  } else if (arrival.kind == wire::Kind::chunk) {
    link_.release(arrival.credits);
    receiver_.on_chunk(landing);
  } else {
    initiator_.on_data(landing, arrival.credits);
  }
}

}  // namespace railyard
