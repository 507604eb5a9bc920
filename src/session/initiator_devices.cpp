// The initiator's ways with device memory that no NIC moves: staging, and copies between two
// processes' devices.

#include "base/errors.hpp"
#include "session/cursor.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_shared_reads = 1024;

}  // namespace

Result<Source> Initiator::stage(Op& op, const Cursor& cursor) {
  if (!ahead_) {
    ahead_ = std::make_unique<ReadAhead>();
  }
  const auto id = static_cast<std::uint64_t>(op.id);
  const auto run_at = [id](const Cursor& place) {
    return ReadAhead::Run{id, place.segment().region->place(), place.local()};
  };
  return ahead_->front(run_at(cursor), [&](const auto& visit) {
    for (Cursor next = cursor;
         !next.at_end() && next.segment().region->place() && visit(run_at(next));) {
      next.advance(next.local().size());
    }
  });
}

/// Nothing of the operation is being copied by a device on return.
void Initiator::leave_devices(Op& op) {
  if (ahead_ && (ahead_->empty() || ahead_->begins_with(static_cast<std::uint64_t>(op.id)))) {
    ahead_.reset();
  }
  if (std::exchange(op.transfer->deliveries, 0) != 0) {
    session_.deliveries().abandon(op);
  }
}

Initiator::Step Initiator::refuse(Op& op, const Error& reason) {
  if (reason.code() != Errc::try_again) {
    session_.fail(op, reason);
  }
  session_.poll_again();
  return std::nullopt;
}

/// The target copies, since only its owner may write to it.
Initiator::Step Initiator::put_shared(Op& op, Path& path, const KeyTable::Reader& keys) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const RegionCore& region = *cursor.segment().region;
  const std::size_t most =
      std::min(transfer.segments.all().size() - cursor.index(), pmd::max_copies);
  constexpr std::size_t head = sizeof(wire::Request) + sizeof(wire::Share);
  std::byte* const body = link_.begin(wire::Kind::put_shared, head + most * sizeof(wire::Piece));
  if (body == nullptr) {
    return std::nullopt;
  }
  KeyEntry* const entry = keys.find(fields_of(region.own_key()).name);
  const auto share = entry != nullptr ? session_.target().share(path, *entry) : std::nullopt;
  if (!share) {
    transfer.frames_only = true;
    return 0;
  }
  store(body, wire::Request{static_cast<std::uint64_t>(op.id), path.id});
  store(body + sizeof(wire::Request), *share);
  const std::uint64_t stamp = path.lane->stamp(lent_buffers_group);
  op.exposed = true;
  region.loan().share_with(path.gate);
  if (op.loan) {
    op.loan->share_with(path.gate);
  }
  std::size_t count = 0;
  for (; count < most && cursor.segment().region == &region && cursor.segment().peer_device;
       ++count) {
    const MutableBytes local = cursor.local(Deliveries::longest_shared);
    const auto offset = static_cast<std::uint64_t>(local.data() - region.bytes().data());
    store(body + head + count * sizeof(wire::Piece),
          wire::Piece{cursor.segment().key, cursor.remote_offset(), local.size(), stamp, offset});
    path.counters.tx_bytes.add(local.size());
    cursor.advance(local.size());
  }
  link_.commit(wire::Kind::put_shared, head + count * sizeof(wire::Piece),
               cursor.at_end() ? wire::flag::last : 0);
  cursor.commit(transfer);
  note_frame(op, cursor.at_end());
  return 0;
}

Initiator::Step Initiator::get_shared(Op& op, Path& path) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const Segment& segment = cursor.segment();
  const Grants::Grant* const grant =
      path.state == Path::State::working ? path.grants.find(segment.key) : nullptr;
  if (grant == nullptr) {
    ask_for_grants(path, cursor);
    return std::nullopt;
  }
  if (session_.deliveries().count() >= most_shared_reads) {
    return std::nullopt;
  }
  if (!grant->shared || grant->key != segment.key ||
      !within(segment.remote_offset, segment.local.size(), grant->size) ||
      grant->shared->open(segment.region->place().device) == nullptr) {
    transfer.frames_only = true;
    return 0;
  }
  if (!path.lane->stands(grant->stamp)) {
    path.grants.forget(mask_of(group_of(segment.key.id)));
    return 0;
  }
  const MutableBytes local = cursor.local(Deliveries::longest_shared);
  Delivery* const delivery = session_.deliveries().add(local.size());
  if (delivery == nullptr) {
    return std::nullopt;
  }
  delivery->shared = grant->shared;
  delivery->shared_offset = cursor.remote_offset();
  delivery->lane = path.id;
  delivery->stamp = grant->stamp;
  deliver(op, segment, local.data(), *delivery);
  op.reached_peer = true;
  path.counters.rx_bytes.add(local.size());
  cursor.advance(local.size());
  cursor.commit(transfer);
  return 0;
}

void Initiator::deliver(Op& op, const Segment& segment, std::byte* to, Delivery& delivery) {
  delivery.op = &op;
  delivery.region = segment.region;
  delivery.to = to;
  ++op.transfer->deliveries;
  session_.deliveries().start(delivery);
}

/// It may have been another key or buffer of the group that was withdrawn.
void Initiator::share_again(Transfer& transfer) {
  constexpr unsigned most_attempts = 4;
  if (!std::exchange(transfer.redo_from, std::pair(0UL, 0UL))) {
    transfer.frames_only = transfer.frames_only || ++transfer.stale_shares >= most_attempts;
  }
}

void Initiator::on_delivered(const Delivery& delivery) {
  link_.release(delivery.credits);
  Op* const op = delivery.op;
  if (op == nullptr) {
    return;
  }
  Transfer& transfer = *op->transfer;
  --transfer.deliveries;
  if (delivery.stale) {
    share_again(transfer);
  } else if (delivery.error) {
    session_.fail(*op, *delivery.error);
    return;
  }
  settle(*op);
}

/// Makes what NICs have written for a get visible on its devices.
Status Initiator::flush_devices(const Transfer& transfer) {
  const Device* flushed = nullptr;
  for (const Segment& segment : transfer.segments.all()) {
    const Device* const device = segment.region->place().device.get();
    if (device != nullptr && device->needs_flush && std::exchange(flushed, device) != device) {
      if (Status status = device->provider->flush(device->ordinal); !status) {
        return status;
      }
    }
  }
  return {};
}

}  // namespace railyard
