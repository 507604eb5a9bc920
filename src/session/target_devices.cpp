// The target's ways with device memory.

#include "session/session_core.hpp"

namespace railyard {

/// It reads ahead across requests, since each is too short to keep both device and lane busy.
Result<Source> Target::stage(const KeyTable::Reader& keys, const ReadAhead::Run& first) {
  if (!ahead_) {
    ahead_ = std::make_unique<ReadAhead>();
  }
  return ahead_->front(first, [&](const auto& visit) {
    bool more = visit(first);
    for (const Job* job = jobs_.front(); more && job != nullptr && job->kind == wire::Kind::get;
         job = jobs_.next(*job)) {
      Decoder pieces(job->bytes.subspan(job == jobs_.front() ? sizeof(wire::Piece) : 0));
      while (more && !pieces.rest().empty()) {
        const auto piece = pieces.get<wire::Piece>();
        const auto source = keys.open(piece.key, piece.offset, piece.size, Rights::read);
        more = source && source->region->place() &&
               visit({job->operation, source->region->place(), source->bytes});
      }
    }
  });
}

void Target::on_shared_put(Job& job, Decoder body) {
  const auto share = body.get<wire::Share>();
  Path* const path = link_.paths().find(job.lane);
  job.bytes = {};
  if (!body.ok() || body.rest().size() % sizeof(wire::Piece) != 0 ||
      body.rest().size() > pmd::max_copies * sizeof(wire::Piece)) {
    session_.protocol_error("a put from device memory is malformed");
    return;
  }
  if (path == nullptr || !path->lane->capabilities().same_host) {
    job.resend = true;
    return;
  }
  // Now, so that a recall which follows this frame finds it.
  const std::shared_ptr<SharedRange> source = path->grants.shared(share);
  while (!body.rest().empty()) {
    const auto piece = body.get<wire::Piece>();
    if (piece.size > Deliveries::longest_shared ||
        !within(piece.place_offset, piece.size, source->size())) {
      session_.protocol_error("a put from device memory is malformed");
      return;
    }
    if (Delivery* const delivery =
            piece.size != 0 ? session_.deliveries().add(piece.size) : nullptr) {
      delivery->shared = source;
      delivery->shared_offset = piece.place_offset;
      delivery->lane = path->id;
      delivery->stamp = piece.place;
      deliver(job, piece.key, piece.offset, *delivery);
      path->counters.rx_bytes.add(piece.size);
    }
  }
}

void Target::deliver(Job& job, const KeyName& key, std::uint64_t offset, Delivery& delivery) {
  delivery.job = &job;
  delivery.key = key;
  delivery.offset = offset;
  ++job.deliveries;
  job.began = true;
  session_.deliveries().start(delivery);
}

void Target::on_delivered(const Delivery& delivery) {
  Job& job = *delivery.job;
  --job.deliveries;
  job.resend = job.resend || delivery.unreachable;
  job.stale = job.stale || delivery.stale;
  if (delivery.error && !job.refusal) {
    job.refusal = delivery.error->code();
  }
}

std::optional<wire::Share> Target::share(Path& path, KeyEntry& entry) {
  const DevicePlace& place = entry.region->place();
  if (!place || !place.device->can.shares || place.use->mode == GpuMemory::staged) {
    return std::nullopt;
  }
  const auto handle = place.device->provider->share(place.device->ordinal, entry.bytes);
  if (!handle) {
    return std::nullopt;
  }
  lend(path, entry);  // so that the peer is told when to close it
  return wire::Share{entry.name.id, entry.bytes.size(), *handle};
}

void Target::note_nic_writes_to(const std::shared_ptr<Device>& device) {
  std::erase_if(to_flush_,
                [&](const auto& known) { return known.expired() || known.lock() == device; });
  to_flush_.push_back(device);
}

std::optional<Errc> Target::flush_devices() {
  for (const auto& known : to_flush_) {
    const auto device = known.lock();
    if (const Status flushed = device ? device->provider->flush(device->ordinal) : Status();
        !flushed) {
      log(LogLevel::warning, "{}", flushed.error().detail());
      return Errc::mapping_failed;
    }
  }
  return std::nullopt;
}

}  // namespace railyard
