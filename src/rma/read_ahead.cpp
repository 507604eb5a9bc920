#include "rma/read_ahead.hpp"

namespace railyard {
namespace {

// A device is read in batches, so that the lane can start as soon as the first is there.
constexpr std::size_t read_batch = 256 * kib;
constexpr std::size_t most_slices = 1024;

}  // namespace

bool ReadAhead::add(std::uint64_t operation, const DevicePlace& place, Bytes bytes) {
  while (!bytes.empty()) {
    // A batch is one operation's, since it fails as a whole.
    if (unstarted_ != 0 &&
        (slices_.back().operation != operation || unstarted_bytes_ >= read_batch)) {
      start_batch();
    }
    if (halted_ || staged_ >= depth || slices_.size() >= most_slices ||
        (!slices_.empty() && device_ != place.device)) {
      return false;
    }
    device_ = place.device;
    const std::size_t size = std::min({bytes.size(), bounces_.room(), read_batch});
    DeviceLease bounce = bounces_.take(*device_, size);
    if (!bounce) {
      return false;
    }
    batch_.add({bounce.get(), bytes.data(), size}, &place, bounce);
    const Bytes staged(bounce.get(), size);
    slices_.push_back({operation, bytes.data(), std::move(bounce), staged});
    place.use->staged_bytes += size;
    staged_ += size;
    unstarted_bytes_ += size;
    ++unstarted_;
    bytes = bytes.subspan(size);
  }
  return true;
}

void ReadAhead::start_batch() {
  if (unstarted_ == 0) {
    return;
  }
  slices_.back().ends_batch = true;
  if (const Status started = queue_.start(device_, batch_.copies()); !started) {
    slices_[slices_.size() - unstarted_].error = started.error();
    halted_ = true;
  }
  batch_.clear();
  unstarted_ = unstarted_bytes_ = 0;
}

Result<Source> ReadAhead::take_front(std::size_t most) {
  if (slices_.empty()) {
    return Error(Errc::no_memory);
  }
  const Slice& first = slices_.front();
  if (ready_ == 0) {
    const Status ended = first.error ? *first.error : queue_.take_oldest();
    if (ended.failed()) {
      clear();
    }
    if (!ended) {
      return ended.error();
    }
    while (!slices_[ready_++].ends_batch) {
    }
  }
  return Source{.bytes = first.bytes.first(std::min(most, first.bytes.size())),
                .staged = first.bounce};
}

void ReadAhead::consume(std::size_t size) {
  Slice& first = slices_.front();
  first.from += size;
  first.bytes = first.bytes.subspan(size);
  staged_ -= size;
  if (first.bytes.empty()) {
    slices_.pop_front();
    --ready_;
  }
}

void ReadAhead::clear() {
  queue_.reset();
  slices_.clear();
  staged_ = ready_ = 0;
  halted_ = false;
}

}  // namespace railyard
