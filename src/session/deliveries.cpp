#include "session/deliveries.hpp"

#include "memory/providers.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

// These keep a poll short, and the wait of whoever takes memory back.
constexpr unsigned most_delivery_batches = 8;
constexpr std::size_t most_deliveries_in_batch = 128;
constexpr std::size_t most_bytes_in_batch = Deliveries::longest_shared;

std::uint64_t operation_of(const Delivery& delivery) {
  return delivery.job != nullptr ? delivery.job->operation
                                 : reinterpret_cast<std::uintptr_t>(delivery.op);
}

}  // namespace

bool Deliveries::stands(const Delivery& delivery) const {
  const Path* const path = paths_.find(delivery.lane);
  return path != nullptr && path->lane->stands(delivery.stamp);
}

Deliveries::Engine& Deliveries::engine() {
  if (!engine_) {
    engine_ = std::make_unique<Engine>();
  }
  return *engine_;
}

Result<DeviceLease> Deliveries::take_bounce(const DevicePlace& place, std::size_t size) {
  if (const Status allowed = place.may_stage(); !allowed) {
    return allowed.error();
  }
  DeviceLease bounce = engine().bounces.take(*place.device, size);
  return bounce ? Result<DeviceLease>(std::move(bounce)) : Error(Errc::no_memory);
}

Delivery* Deliveries::add(std::size_t size) {
  Delivery* const delivery = waiting_.add(*session_.host().blocks(), {});
  if (delivery == nullptr) {
    session_.abort(Errc::no_memory);
    return nullptr;
  }
  delivery->size = size;
  ++count_;
  return delivery;
}

void Deliveries::drop(Delivery& delivery) {
  Parcels<Delivery>::erase(delivery);
  if (--count_ == 0) {
    engine_.reset();
  }
}

void Deliveries::pump() {
  end_copied();
  for (unsigned round = 0; round < most_delivery_batches && !due_.empty() && start_batch();
       ++round) {
  }
}

void Deliveries::end_copied() {
  while (const Delivery* const first = copying_.front()) {
    const Status status = first->in_batch ? engine_->line.take_oldest() : Status();
    if (status.try_again()) {
      return;
    }
    for (bool more = true; more;) {
      Delivery& delivery = *copying_.front();
      more = delivery.in_batch && !delivery.ends_batch;
      if (!status && !delivery.error) {
        delivery.error = status.error();
      }
      end(delivery);
    }
  }
}

/// Leaves `region` null if the destination has been taken back.
void Deliveries::locate(Delivery& delivery, const KeyTable::Reader& keys) {
  if (delivery.job != nullptr) {
    const auto place = keys.open(delivery.key, delivery.offset, delivery.size, Rights::write);
    delivery.region = place ? place->region : nullptr;
    if (place) {
      delivery.to = place->bytes.data();
    } else {
      delivery.error = place.error();
    }
  } else if (Op* const op = delivery.op;
             op != nullptr && op->lost_memory(session_.host().memory())) {
    delivery.region = nullptr;
    delivery.error = op->loss();
  } else if (op != nullptr && op->loan) {
    op->loan->share_with(delivery.region->place().device);
  }
}

/// If the peer took its memory back while a device was copying from it, what has arrived may never
/// have been meant for us.
void Deliveries::wipe_if_late(Delivery& delivery) {
  if (!delivery.shared || delivery.stale || stands(delivery)) {
    return;
  }
  delivery.stale = true;
  const KeyTable::Reader keys(*session_.host().memory().keys, session_.host().index());
  locate(delivery, keys);
  if (!delivery.in_batch || delivery.unreachable || delivery.region == nullptr) {
    return;
  }
  const Buffer zeros(std::min(delivery.size, Device::bounce_size));
  for (std::size_t done = 0; done < delivery.size && !delivery.error; done += zeros.size()) {
    const DeviceCopy copy{delivery.to + done, zeros.data(),
                          std::min(zeros.size(), delivery.size - done)};
    if (const Status wiped = copy_and_wait(delivery.region->place().device, copy); !wiped) {
      delivery.error = wiped.error();
    }
  }
}

/// False if the line has no room.
bool Deliveries::start_batch() {
  Engine& parts = engine();
  if (parts.line.batches() >= most_delivery_batches) {
    return false;
  }
  const KeyTable::Reader keys(*session_.host().memory().keys, session_.host().index());
  std::shared_ptr<Device> device;
  List<Delivery> taken;
  parts.batch.clear();
  for (std::size_t count = 0, bytes = 0;
       !due_.empty() && count < most_deliveries_in_batch && bytes < most_bytes_in_batch; ++count) {
    Delivery& delivery = *due_.front();
    // A batch is one operation's, since it fails as a whole.
    if (!taken.empty() && operation_of(delivery) != operation_of(*taken.back())) {
      break;
    }
    delivery.stale = delivery.shared && !stands(delivery);
    locate(delivery, keys);
    if (delivery.region != nullptr && !delivery.stale) {
      const DevicePlace& place = delivery.region->place();
      if (place && (device ? device != place.device : !parts.line.accepts(*place.device))) {
        break;
      }
      const std::byte* const from =
          delivery.shared && place ? delivery.shared->open(place.device) : delivery.bounce.get();
      if (from != nullptr) {
        device = place.device;
        parts.batch.add({delivery.to, from + delivery.shared_offset, delivery.size}, &place,
                        delivery.shared ? delivery.shared : std::shared_ptr<void>(delivery.bounce));
        (delivery.shared ? place.use->ipc_bytes : place.use->staged_bytes) += delivery.size;
        bytes += delivery.size;
      } else {
        delivery.unreachable = true;
      }
    }
    taken.push_back(delivery);
  }
  if (taken.empty()) {
    return false;
  }
  const Status started = device ? parts.line.start(device, parts.batch.copies()) : Status();
  for (Delivery* delivery = taken.front(); delivery != nullptr; delivery = taken.next(*delivery)) {
    delivery->in_batch = device && started;
    delivery->ends_batch = delivery == taken.back();
    if (!started && !delivery->error) {
      delivery->error = started.error();
    }
  }
  copying_.take_all(taken);
  return true;
}

void Deliveries::end(Delivery& delivery) {
  // Out of the list first, since a failure abandons the rest of its operation.
  List<Delivery>::remove(delivery);
  wipe_if_late(delivery);
  if (delivery.job != nullptr) {
    Target::on_delivered(delivery);
  } else {
    session_.initiator().on_delivered(delivery);
  }
  drop(delivery);
}

void Deliveries::abandon(const Op& op) {
  bool under_way = false;
  for (List<Delivery>* const list : {&due_, &copying_}) {
    for (Delivery* one = list->front(); one != nullptr; one = list->next(*one)) {
      if (one->op == &op) {
        under_way = under_way || one->in_batch;
        one->op = nullptr;
        one->region = nullptr;
      }
    }
  }
  if (under_way) {
    engine_->line.wait();
  }
}

void Deliveries::clear() {
  engine_.reset();
  for (Delivery* one = copying_.front(); one != nullptr; one = copying_.next(*one)) {
    wipe_if_late(*one);
  }
  for (Parcels<Delivery>* const list : {&waiting_, &due_, &copying_}) {
    list->clear();
  }
  count_ = 0;
}

}  // namespace railyard
