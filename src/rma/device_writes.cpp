#include "rma/device_writes.hpp"

#include "memory/providers.hpp"
#include "rma/target.hpp"

namespace railyard {
namespace {

static_assert(Stream::slice_size <= Device::bounce_size);

// These limits keep a poll short, and also the wait of a thread that takes memory back.
constexpr unsigned most_batches = 8;
constexpr std::size_t most_writes_in_batch = 128;
constexpr std::size_t most_bytes_in_batch = DeviceWrites::longest_shared;

std::uint64_t operation_of(const DeviceWrite& write) {
  return write.job != nullptr ? write.operation : reinterpret_cast<std::uintptr_t>(write.op);
}

}  // namespace

bool DeviceWrites::stands(const DeviceWrite& write) const {
  const LaneState* const lane = stream_.lanes().find(write.lane);
  return lane != nullptr && lane->same_host() != nullptr && lane->same_host()->stands(write.stamp);
}

DeviceWrites::Engine& DeviceWrites::engine() {
  if (!engine_) {
    engine_ = std::make_unique<Engine>();
  }
  return *engine_;
}

MutableBytes DeviceWrites::place(DataFrame& frame, const KeyRange& range) {
  const DevicePlace& place = range.region->place();
  if (!place || frame.size == 0) [[likely]] {
    return range.bytes;
  }
  const Status allowed = place.may_stage();
  if (allowed && !frame.bounce) {
    frame.bounce = engine().bounces.take(*place.device, frame.size);
  }
  if (!frame.bounce) {
    frame.refusal = allowed ? Errc::no_memory : allowed.error().code();
    return {};
  }
  return MutableBytes(frame.bounce.get(), frame.size).subspan(frame.moved);
}

DeviceWrite* DeviceWrites::add(std::size_t size) {
  DeviceWrite* const write = due_.add(*stream_.worker().blocks(), {});
  if (write == nullptr) {
    stream_.listener().abort(Errc::no_memory);
    return nullptr;
  }
  write->size = size;
  ++count_;
  return write;
}

void DeviceWrites::pump() {
  end_copied();
  for (unsigned round = 0; round < most_batches && !due_.empty() && start_batch(); ++round) {
  }
}

void DeviceWrites::end_copied() {
  while (const DeviceWrite* const first = copying_.front()) {
    const Status status = first->in_batch ? engine_->queue.take_oldest() : Status();
    if (status.try_again()) {
      return;
    }
    for (bool more = true; more;) {
      DeviceWrite& write = *copying_.front();
      more = write.in_batch && !write.ends_batch;
      if (!status && !write.error) {
        write.error = status.error();
      }
      end(write);
    }
  }
}

/// Cuts a put's write where a page of its lease ends. The rest is the next that is due.
void DeviceWrites::split(DeviceWrite& write, std::size_t size) {
  if (size == write.size) {
    return;
  }
  if (DeviceWrite* const rest = add(write.size - size)) {
    due_.insert_after(&write, *rest);
    rest->bounce = write.bounce;
    rest->shared = write.shared;
    rest->source_offset = write.source_offset + size;
    rest->lane = write.lane;
    rest->stamp = write.stamp;
    rest->job = write.job;
    rest->operation = write.operation;
    rest->key = write.key;
    rest->offset = write.offset + size;
    ++write.job->device_writes;
  }
  write.size = size;
}

/// Leaves `region` null if the destination has been taken back.
void DeviceWrites::locate(DeviceWrite& write, const KeyTable::Reader& keys) {
  if (write.job != nullptr) {
    const auto place = keys.open(write.key, write.offset, write.size, Rights::write);
    write.region = place ? place->region : nullptr;
    if (place) {
      write.to = place->bytes.data();
      split(write, place->bytes.size());
    } else {
      write.error = place.error();
    }
  } else if (Op* const op = write.op; op != nullptr && op->lost_memory(stream_.worker().memory())) {
    write.region = nullptr;
    write.error = op->loss();
  } else if (op != nullptr && op->token) {
    op->token->share_with(write.region->place().device);
  }
}

/// If the peer took its memory back while a device was copying from it, what has arrived may never
/// have been meant for us.
void DeviceWrites::wipe_if_late(DeviceWrite& write) {
  if (!write.shared || write.stale || stands(write)) {
    return;
  }
  write.stale = true;
  const KeyTable::Reader keys = stream_.worker().read_keys();
  locate(write, keys);
  if (!write.in_batch || write.unreachable || write.region == nullptr) {
    return;
  }
  const Buffer zeros(std::min(write.size, Device::bounce_size));
  for (std::size_t done = 0; done < write.size && !write.error; done += zeros.size()) {
    const DeviceCopy copy{write.to + done, zeros.data(), std::min(zeros.size(), write.size - done)};
    if (const Status wiped = copy_and_wait(write.region->place().device, copy); !wiped) {
      write.error = wiped.error();
    }
  }
}

/// Returns false if no batch could be started, for lack of room or while its source is being
/// opened.
bool DeviceWrites::start_batch() {
  Engine& parts = engine();
  if (parts.queue.batches() >= most_batches) {
    return false;
  }
  const KeyTable::Reader keys = stream_.worker().read_keys();
  std::shared_ptr<Device> device;
  List<DeviceWrite> taken;
  parts.batch.clear();
  for (std::size_t count = 0, bytes = 0;
       !due_.empty() && count < most_writes_in_batch && bytes < most_bytes_in_batch; ++count) {
    DeviceWrite& write = *due_.front();
    // A batch is one operation's, since it fails as a whole.
    if (!taken.empty() && operation_of(write) != operation_of(*taken.back())) {
      break;
    }
    write.stale = write.shared && !stands(write);
    locate(write, keys);
    if (write.region != nullptr && !write.stale) {
      const DevicePlace& place = write.region->place();
      if (place && (device ? device != place.device : !parts.queue.accepts(*place.device))) {
        break;
      }
      const Result<const std::byte*> from =
          write.shared && place ? write.shared->open(place, stream_.worker().loop().now())
                                : write.bounce.get();
      if (!from) {
        break;
      }
      if (*from != nullptr) {
        device = place.device;
        parts.batch.add({write.to, *from + write.source_offset, write.size}, &place,
                        write.shared ? write.shared : std::shared_ptr<void>(write.bounce));
        (write.shared ? place.use->ipc_bytes : place.use->staged_bytes) += write.size;
        bytes += write.size;
      } else {
        write.unreachable = true;
      }
    }
    taken.push_back(write);
  }
  if (taken.empty()) {
    return false;
  }
  const Status started = device ? parts.queue.start(device, parts.batch.copies()) : Status();
  for (DeviceWrite& write : taken) {
    write.in_batch = device && started;
    write.ends_batch = &write == taken.back();
    if (!started && !write.error) {
      write.error = started.error();
    }
  }
  copying_.take_all(taken);
  return true;
}

void DeviceWrites::end(DeviceWrite& write) {
  // Out of the list first, since a failure abandons the rest of its operation.
  List<DeviceWrite>::remove(write);
  wipe_if_late(write);
  on_written_(write);
  FrameList<DeviceWrite>::erase(write);
  if (--count_ == 0) {
    engine_.reset();
  }
}

void DeviceWrites::abandon(const Op& op) {
  bool under_way = false;
  for (List<DeviceWrite>* const list : {&due_, &copying_}) {
    for (DeviceWrite& write : *list) {
      if (write.op == &op) {
        under_way = under_way || write.in_batch;
        write.op = nullptr;
        write.region = nullptr;
      }
    }
  }
  if (under_way) {
    engine_->queue.wait();
  }
}

void DeviceWrites::clear() {
  engine_.reset();
  for (DeviceWrite& write : copying_) {
    wipe_if_late(write);
  }
  due_.clear();
  copying_.clear();
  count_ = 0;
}

}  // namespace railyard
