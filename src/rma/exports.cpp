#include "rma/exports.hpp"

#include "base/log.hpp"
#include "rma/nic_flush.hpp"

namespace railyard {
namespace {

void confirm(const std::vector<Confirmation>& confirmations) {
  for (const Confirmation& confirmation : confirmations) {
    *confirmation = true;
  }
}

/// What follows a grant whose memory the lane's NIC holds in several registrations, or nothing.
Buffer describe_pieces(const LaneState& lane, const KeyEntry& entry) {
  const Bytes bytes = entry.bytes;
  const std::size_t first_size = lane.piece_at(*entry.region, bytes.data()).reach;
  if (first_size >= bytes.size()) {
    return {};
  }
  const std::size_t size = lane.piece_at(*entry.region, &bytes[first_size]).reach;
  Encoder fields;
  fields.put(wire::GrantPieces{first_size, size});
  for (std::size_t offset = first_size, count = 0;
       offset < bytes.size() && count < wire::GrantPieces::most_keys; offset += size, ++count) {
    const MutableBytes piece = entry.bytes.subspan(offset, std::min(size, bytes.size() - offset));
    const pmd::MemoryHandle handle = lane.piece_at(*entry.region, piece.data()).handle;
    const auto exposed =
        lane.driver->expose({piece, entry.rights, group_of(entry.name.id), &handle});
    if (!exposed) {
      break;
    }
    fields.put(exposed->key);
  }
  return fields.take();
}

}  // namespace

class Exports::LaneImporter final : public KeyImporter,
                                    public std::enable_shared_from_this<LaneImporter> {
 public:
  LaneImporter(Exports& exports, const LaneState& lane)
      : session_(exports.stream_.listener()), exports_(exports), lane_(lane.id), gate_(lane.gate) {}

  [[nodiscard]] const std::shared_ptr<pmd::Gate>& gate() const override { return gate_; }

  void recall(pmd::GroupMask groups, Confirmation confirmation) override {
    const WorkerContext& worker = exports_.stream_.worker();
    if (worker.owner().is_caller()) {
      // The recall is not mailed, so that it goes out ahead of whatever the application does next.
      exports_.recall(lane_, groups, confirmation);
    } else {
      worker.loop().mailbox().post([self = shared_from_this(), groups, confirmation] {
        self->exports_.recall(self->lane_, groups, confirmation);
      });
    }
  }

 private:
  Ref<> session_;
  Exports& exports_;
  LaneId lane_;
  std::shared_ptr<pmd::Gate> gate_;
};

void Exports::recall(LaneId lane, pmd::GroupMask groups, const Confirmation& confirmation) {
  const bool lane_open = stream_.lanes().find(lane) != nullptr;
  if (lane_open) {
    recall_groups_ |= groups;
    stream_.schedule();
  }
  if (confirmation && lane_open) {
    to_recall_.push_back(confirmation);
  } else if (confirmation) {
    *confirmation = true;
  }
}

void Exports::pump() {
  if (recall_groups_ != 0 && !recalling_ &&
      stream_.send(wire::Kind::recall, bytes_of(recall_groups_))) {
    recall_groups_ = 0;
    recalling_ = std::exchange(to_recall_, {});
  }
}

bool Exports::send_grant(const wire::LookUp& question) {
  const KeyName& key = question.key;
  const KeyTable::Reader keys = stream_.worker().read_keys();
  KeyEntry* const entry = keys.find(key);
  LaneState* const lane = stream_.lanes().find(question.lane);
  const bool reachable = entry != nullptr && !entry->bytes.empty() &&
                         entry->rights != Rights::none && lane != nullptr && lane->gate &&
                         lane->state != LaneState::State::closing;
  if (reachable && lane->prepare(*entry->region).try_again()) {
    stream_.poll_again();
    return false;
  }
  const bool one_sided = reachable && lane->reaches(*entry->region);
  const Buffer pieces = one_sided ? describe_pieces(*lane, *entry) : Buffer();
  // Room comes first: an exposure may pass a descriptor, which the peer must then hear about.
  const Stream::Room room = stream_.begin(
      wire::Kind::grant, sizeof(wire::Grant) + std::max(sizeof(wire::Share), pieces.size()));
  if (!room) {
    return false;
  }
  wire::Grant grant{
      .key_id = key.id, .size = 0, .memory = {}, .lane = static_cast<LaneId>(question.lane)};
  std::optional<wire::Share> shared;
  if (one_sided) {
    const auto first = lane->piece_at(*entry->region, entry->bytes.data());
    lend(*lane, *entry);
    entry->region->registrations().note_lent();
    grant.size = entry->bytes.size();
    grant.memory =
        lane->driver
            ->expose({entry->bytes.first(std::min(first.reach, entry->bytes.size())), entry->rights,
                      group_of(key.id), &first.handle, entry->shared_file})
            .value_or(pmd::RemoteMemory{});
    if (const auto& device = entry->region->place().device; device && device->needs_flush) {
      note_nic_writes_to(device);
      grant.needs_flush = 1;
    }
    // The peer reads its writes back, but a put may also be a read by this side's NIC.
    if (entry->region->place().allocation.needs_nic_flush) {
      std::erase_if(to_flush_by_nic_, [](const auto& known) { return known.expired(); });
      to_flush_by_nic_.insert(entry->region->registrations().weak_from_this());
      grant.needs_flush = 1;
    }
  } else if (reachable && lane->driver->capabilities().same_host &&
             allows(entry->rights, Rights::read)) {
    grant.size = entry->bytes.size();
    grant.memory.key = lane->same_host()->stamp(group_of(key.id));
    shared = share(*lane, *entry);
  }
  store(room.body, grant);
  const Bytes further = grant.memory.rights != 0 ? Bytes(pieces) : Bytes();
  const Bytes rest = shared ? bytes_of(*shared) : further;
  copy_bytes(room.body + sizeof grant, rest);
  stream_.commit(room, wire::Kind::grant, sizeof grant + rest.size());
  return true;
}

void Exports::lend(LaneState& lane, KeyEntry& entry) {
  std::shared_ptr<KeyImporter>& importer = grants_.of(lane).importer;
  if (!importer) {
    importer = std::make_shared<LaneImporter>(*this, lane);
    lane.has_granted = true;
  }
  entry.export_to(importer);
}

void Exports::on_recalled() {
  if (recalling_) {
    confirm(*std::exchange(recalling_, {}));
  } else {
    stream_.listener().protocol_error("a recall was confirmed that was not made");
  }
}

void Exports::on_all_fenced() {
  recall_groups_ = 0;
  confirm(std::exchange(to_recall_, {}));
  if (recalling_) {
    confirm(std::exchange(*recalling_, {}));  // Its answer is still to come.
  }
}

std::optional<wire::Share> Exports::share(LaneState& lane, KeyEntry& entry) {
  const DevicePlace& place = entry.region->place();
  if (!place || !place.device->can.shares || place.use->mode == GpuMemory::staged) {
    return std::nullopt;
  }
  const auto handle = place.device->provider->share(place.device->ordinal, entry.bytes);
  if (!handle) {
    place.device->warn("is staged for a peer on this host", handle.error());
    return std::nullopt;
  }
  lend(lane, entry);  // so that the peer is told when to close it
  return wire::Share{entry.name.id, entry.bytes.size(), *handle};
}

void Exports::note_nic_writes_to(const std::shared_ptr<Device>& device) {
  std::erase_if(to_flush_,
                [&](const auto& known) { return known.expired() || known.lock() == device; });
  to_flush_.push_back(device);
}

std::optional<Errc> Exports::flush_devices() {
  NicFlush nics(stream_);
  for (const auto& known : to_flush_by_nic_) {
    if (const auto range = known.lock()) {
      nics.cover(*range);
    }
  }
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
