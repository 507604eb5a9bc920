#include "rma/device_transfers.hpp"

#include "rma/nic_flush.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_shared_reads = 1024;

}  // namespace

Result<Source> DeviceTransfers::stage(const Op& op, const Cursor& cursor, bool oldest) {
  std::unique_ptr<ReadAhead>& ahead = ahead_.at(oldest ? 0 : 1);
  if (!ahead) {
    ahead = std::make_unique<ReadAhead>();
  }
  const auto id = static_cast<std::uint64_t>(op.id);
  const auto run_at = [id](const Cursor& place) {
    return ReadAhead::Run{id, place.segment().region->place(), place.local()};
  };
  return ahead->front(run_at(cursor), [&](const auto& visit) {
    for (Cursor next = cursor;
         !next.at_end() && next.segment().region->place() && visit(run_at(next));) {
      next.advance(next.local().size());
    }
  });
}

void DeviceTransfers::release(Op& op) {
  for (std::unique_ptr<ReadAhead>& ahead : ahead_) {
    if (ahead && (ahead->empty() || ahead->begins_with(static_cast<std::uint64_t>(op.id)))) {
      ahead.reset();
    }
  }
  if (std::exchange(op.transfer->device_writes, 0) != 0) {
    writes_.abandon(op);
  }
}

Step DeviceTransfers::put_shared(Op& op, LaneState& lane, const KeyTable::Reader& keys) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const RegionCore& region = *cursor.segment().region;
  const std::size_t most =
      std::min(transfer.segments.all().size() - cursor.index(), pmd::max_copies);
  constexpr std::size_t head = sizeof(wire::Request) + sizeof(wire::Share);
  const Stream::Room room =
      stream_.begin(wire::Kind::put_shared, head + most * sizeof(wire::Piece));
  if (!room) {
    return std::nullopt;
  }
  KeyEntry* const entry = keys.find(fields_of(region.own_key()).name);
  const auto share = entry != nullptr ? exports_.share(lane, *entry) : std::nullopt;
  if (!share) {
    transfer.frames_only = true;
    return 0;
  }
  store(room.body, wire::Request{static_cast<std::uint64_t>(op.id), lane.id});
  store(room.body + sizeof(wire::Request), *share);
  const std::uint64_t stamp = lane.same_host()->stamp(lent_buffers_group);
  op.exposed = true;
  region.token().share_with(lane.gate);
  if (op.token) {
    op.token->share_with(lane.gate);
  }
  std::size_t count = 0;
  for (; count < most && cursor.segment().region == &region && cursor.segment().peer_device;
       ++count) {
    const MutableBytes local = cursor.local(DeviceWrites::longest_shared);
    const auto offset = static_cast<std::uint64_t>(local.data() - region.bytes().data());
    store(room.body + head + count * sizeof(wire::Piece),
          wire::Piece{cursor.segment().key, cursor.remote_offset(), local.size(), stamp, offset});
    lane.counters.tx_bytes.add(local.size());
    cursor.advance(local.size());
  }
  stream_.commit(room, wire::Kind::put_shared, head + count * sizeof(wire::Piece),
                 cursor.at_end() ? wire::flag::last : 0);
  cursor.commit_frame(op);
  return 0;
}

Step DeviceTransfers::get_shared(Op& op, LaneState& lane) {
  Transfer& transfer = *op.transfer;
  Cursor cursor(transfer);
  const Segment& segment = cursor.segment();
  Grants& grants = grants_.of(lane);
  const Grants::Grant* const grant = grants.find(segment.key);
  if (grant == nullptr) {
    grants.ask(cursor);
    return std::nullopt;
  }
  if (writes_.count() >= most_shared_reads) {
    return std::nullopt;
  }
  const bool covered = grant->shared && grant->key == segment.key &&
                       within(segment.remote_offset, segment.local.size(), grant->size);
  const Result<const std::byte*> source =
      covered ? grant->shared->open(segment.region->place(), stream_.worker().loop().now())
              : nullptr;
  if (!source) {
    stream_.poll_again();
    return std::nullopt;
  }
  if (*source == nullptr) {
    transfer.frames_only = true;
    return 0;
  }
  if (!lane.same_host()->stands(grant->stamp)) {
    grants.forget(mask_of(group_of(segment.key.id)));
    return 0;
  }
  const MutableBytes local = cursor.local(DeviceWrites::longest_shared);
  DeviceWrite* const write = add_write(op, segment, local);
  if (write == nullptr) {
    return std::nullopt;
  }
  write->shared = grant->shared;
  write->source_offset = cursor.remote_offset();
  write->lane = lane.id;
  write->stamp = grant->stamp;
  op.reached_peer = true;
  lane.counters.rx_bytes.add(local.size());
  cursor.advance(local.size());
  cursor.commit(transfer);
  return 0;
}

DeviceWrite* DeviceTransfers::add_write(Op& op, const Segment& segment, MutableBytes to) {
  DeviceWrite* const write = writes_.add(to.size());
  if (write != nullptr) {
    write->op = &op;
    write->region = segment.region;
    write->to = to.data();
    ++op.transfer->device_writes;
  }
  return write;
}

Status DeviceTransfers::flush(const Transfer& transfer) const {
  NicFlush nics(stream_);
  const RegionCore* previous = nullptr;
  const Device* flushed = nullptr;
  for (const Segment& segment : transfer.segments.all()) {
    const DevicePlace& place = segment.region->place();
    if (std::exchange(previous, segment.region) != segment.region &&
        place.allocation.needs_nic_flush) {
      nics.cover(segment.region->registrations());
    }
    const Device* const device = place.device.get();
    if (device != nullptr && device->needs_flush && std::exchange(flushed, device) != device) {
      if (Status status = device->provider->flush(device->ordinal); !status) {
        return status;
      }
    }
  }
  return {};
}

}  // namespace railyard
