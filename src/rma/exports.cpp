#include "rma/exports.hpp"

#include "base/log.hpp"
#include "rma/nic_flush.hpp"

namespace railyard {
namespace {

// With a mask or a lane's number in front, each of these fits a frame of one credit.
constexpr std::size_t most_recalled_ids = wire::credit_size / sizeof(std::uint64_t) - 1;
constexpr std::size_t most_extents_in_frame = wire::credit_size / sizeof(wire::Extent) - 1;

void confirm(const std::vector<Confirmation>& confirmations) {
  for (const Confirmation& confirmation : confirmations) {
    *confirmation = true;
  }
}

/// The bytes of a key from `offset` on that one copy through the lane can cover. The lane must
/// reach their region.
KeyRange extent_of(const LaneState& lane, const KeyEntry& entry, std::size_t offset) {
  const auto [bytes, region] = entry.at(offset);
  return {bytes.first(std::min(bytes.size(), lane.piece_at(*region, bytes.data()).reach)), region};
}

}  // namespace

class Exports::LaneImporter final : public KeyImporter,
                                    public std::enable_shared_from_this<LaneImporter> {
 public:
  LaneImporter(Exports& exports, const LaneState& lane)
      : session_(exports.stream_.listener()), exports_(exports), lane_(lane.id), gate_(lane.gate) {}

  [[nodiscard]] const std::shared_ptr<pmd::Gate>& gate() const override { return gate_; }

  void recall(Recall keys, Confirmation confirmation) override {
    const WorkerContext& worker = exports_.stream_.worker();
    if (worker.owner().is_caller()) {
      // The recall is not mailed, so that it goes out ahead of whatever the application does next.
      exports_.recall(lane_, keys, confirmation);
    } else {
      worker.loop().mailbox().post([self = shared_from_this(), keys, confirmation] {
        self->exports_.recall(self->lane_, keys, confirmation);
      });
    }
  }

 private:
  Ref<> session_;
  Exports& exports_;
  LaneId lane_;
  std::shared_ptr<pmd::Gate> gate_;
};

void Exports::recall(LaneId lane, Recall keys, const Confirmation& confirmation) {
  const bool lane_open = stream_.lanes().find(lane) != nullptr;
  if (lane_open) {
    recall_groups_ |= keys.groups;
    if (keys.id && recall_ids_.size() < most_recalled_ids) {
      recall_ids_.push_back(*keys.id);
    } else if (keys.id) {
      recall_groups_ |= mask_of(group_of(*keys.id));
    }
    stream_.schedule();
  }
  if (confirmation && lane_open) {
    to_recall_.push_back(confirmation);
  } else if (confirmation) {
    *confirmation = true;
  }
}

void Exports::pump() {
  if (idle() || recalling_) {
    return;
  }
  const Bytes ids = std::as_bytes(std::span(recall_ids_));
  const std::size_t size = sizeof recall_groups_ + ids.size();
  if (const Stream::Room room = stream_.begin(wire::Kind::recall, size)) {
    store(room.body, std::exchange(recall_groups_, 0));
    copy_bytes(room.body + sizeof recall_groups_, ids);
    stream_.commit(room, wire::Kind::recall, size);
    recall_ids_.clear();
    recalling_ = std::exchange(to_recall_, {});
  }
}

bool Exports::send_grant(const wire::LookUp& question) {
  const KeyName& key = question.key;
  const KeyTable::Reader keys = stream_.worker().read_keys();
  KeyEntry* const entry = keys.find(key);
  LaneState* const lane = stream_.lanes().find(question.lane);
  // What a peer on this host could map or read by itself would be more than a lease's pages.
  const bool reachable = entry != nullptr && entry->size() != 0 && entry->rights != Rights::none &&
                         lane != nullptr && lane->gate &&
                         lane->state != LaneState::State::closing &&
                         (!entry->is_lease() || lane->port.needs_registration);
  if (reachable && !send_extents(*lane, *entry)) {
    return false;
  }
  // Room comes first: an exposure may pass a descriptor, which the peer must then hear about.
  const Stream::Room room =
      stream_.begin(wire::Kind::grant, sizeof(wire::Grant) + sizeof(wire::Share));
  if (!room) {
    return false;
  }
  wire::Grant grant{
      .key_id = key.id, .size = 0, .memory = {}, .lane = static_cast<LaneId>(question.lane)};
  std::optional<wire::Share> shared;
  if (reachable && lane->reaches(*entry->at(described_.bytes).region)) {
    const KeyRange last = extent_of(*lane, *entry, described_.bytes);
    lend(*lane, *entry);
    grant.size = described_.bytes + last.bytes.size();
    grant.memory = expose(*lane, *entry, last).value_or(pmd::RemoteMemory{});
    grant.needs_flush = described_.needs_flush ? 1 : 0;
  } else if (reachable && lane->driver->capabilities().same_host && !entry->is_lease() &&
             allows(entry->rights, Rights::read)) {
    grant.size = entry->bytes.size();
    grant.memory.key = lane->same_host()->stamp(group_of(key.id));
    shared = share(*lane, *entry);
  }
  described_ = {};
  store(room.body, grant);
  const Bytes rest = shared ? bytes_of(*shared) : Bytes();
  copy_bytes(room.body + sizeof grant, rest);
  stream_.commit(room, wire::Kind::grant, sizeof grant + rest.size());
  return true;
}

/// Whether the next extent is neither the last, which the grant itself describes, nor out of the
/// lane's reach. It says "try again" while the extent's region is being registered.
Result<bool> Exports::has_leading_extent(const LaneState& lane, const KeyEntry& entry) const {
  const RegionCore& region = *entry.at(described_.bytes).region;
  if (lane.prepare(region).try_again()) {
    return Error(Errc::try_again);
  }
  return lane.reaches(region) && described_.extents < wire::Extent::most && !described_.refused &&
         described_.bytes + extent_of(lane, entry, described_.bytes).bytes.size() < entry.size();
}

/// Returns true once the grant can follow. It sends one frame at a time, to keep the poll short.
bool Exports::send_extents(LaneState& lane, const KeyEntry& entry) {
  Result<bool> more = has_leading_extent(lane, entry);
  if (more && *more) {
    constexpr std::size_t longest =
        sizeof(std::uint64_t) + most_extents_in_frame * sizeof(wire::Extent);
    const Stream::Room room = stream_.begin(wire::Kind::extents, longest);
    if (!room) {
      return false;
    }
    store(room.body, std::uint64_t{lane.id});
    std::size_t size = sizeof(std::uint64_t);
    for (; more && *more && size < longest; more = has_leading_extent(lane, entry)) {
      const KeyRange extent = extent_of(lane, entry, described_.bytes);
      if (const auto memory = expose(lane, entry, extent)) {
        store(room.body + size, wire::Extent{extent.bytes.size(), memory->address, memory->key});
        size += sizeof(wire::Extent);
        described_.bytes += extent.bytes.size();
        ++described_.extents;
      } else {
        described_.refused = true;
      }
    }
    stream_.commit(room, wire::Kind::extents, size);
  }
  if (more && !*more) {
    return true;
  }
  stream_.poll_again();
  return false;
}

std::optional<pmd::RemoteMemory> Exports::expose(LaneState& lane, const KeyEntry& entry,
                                                 const KeyRange& extent) {
  const RegionCore& region = *extent.region;
  region.registrations().note_lent();
  if (const auto& device = region.place().device; device && device->needs_flush) {
    note_nic_writes_to(device);
    described_.needs_flush = true;
  }
  // The peer reads its writes back, but a put may also be a read by this side's NIC.
  if (region.place().allocation.needs_nic_flush) {
    if (to_flush_by_nic_.insert(region.registrations().weak_from_this()).second) {
      std::erase_if(to_flush_by_nic_, [](const auto& known) { return known.expired(); });
    }
    described_.needs_flush = true;
  }
  const pmd::MemoryHandle handle = lane.piece_at(region, extent.bytes.data()).handle;
  return lane.driver->expose(
      {extent.bytes, entry.rights, group_of(entry.name.id), &handle, entry.shared_file});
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
  recall_ids_.clear();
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
