#include "soak/random/slot.hpp"

#include <algorithm>

#include "soak/protocol.hpp"

namespace railyard::soak {
namespace {

constexpr std::size_t cell_size = MemoryModel::cell_size;
/// An issued key begins here, and no transfer touches what lies before.
constexpr std::size_t first_offset = 3 * cell_size;
constexpr std::size_t most_ranges = 32;

}  // namespace

Result<Memory> Memory::make(Node& node, bool allocated) {
  std::vector<std::byte> heap(allocated ? 0 : largest_transfer);
  auto region = allocated ? node.allocate(largest_transfer) : node.register_memory(heap);
  if (!region) {
    return region.error();
  }
  return Memory{std::move(heap), std::move(*region)};
}

Status Slot::renew_local() {
  auto made = Memory::make(client_, caller_.dice.one_in(2));
  if (!made) {
    return made.error();
  }
  local_ = std::move(*made);
  spoil(local_.region.bytes());
  return {};
}

Status Slot::renew_remote() {
  auto made = Memory::make(server_, caller_.dice.one_in(2));
  const auto issued = made ? made->region.issue_key(first_offset, largest_transfer - first_offset,
                                                    Rights::read_write)
                           : made.error();
  if (!issued) {
    return issued.error();
  }
  remote_.region = {};  // before its memory goes
  remote_ = std::move(*made);
  write_noise(remote_.bytes(), 0);
  keys_ = {{*issued, first_offset}};
  if (!caller_.dice.one_in(4)) {
    keys_.push_back({remote_.region.key(), 0});
  }
  model_ = {};
  withdrawn_ = may_still_land_ = false;
  remote_at_withdrawal_.clear();
  return {};
}

/// In order and apart. Either each has any of the keys, or all have the same.
std::vector<Range> Slot::draw_ranges() {
  Dice& dice = caller_.dice;
  const std::size_t count = dice.one_in(2) ? 1 : dice.size(most_ranges);
  const std::size_t room = (largest_transfer - first_offset) / cell_size / count;
  const std::size_t longest = dice.size(room);
  const bool mixes_keys = dice.one_in(3);
  const LentKey* lent = nullptr;
  std::vector<Range> ranges;
  spans_.clear();
  for (std::size_t index = 0; index < count; ++index) {
    const std::size_t cells = longest - dice.below(longest) / 2;
    const std::size_t offset =
        first_offset + (index * room + dice.below(room - cells + 1)) * cell_size;
    lent = lent == nullptr || mixes_keys ? &keys_[dice.below(keys_.size())] : lent;
    spans_.push_back({offset, cells * cell_size});
    ranges.push_back(
        {&local_.region, offset, &lent->key, offset - lent->offset, cells * cell_size});
  }
  return ranges;
}

Status Slot::transfer() {
  finish();
  Status ready = local_.region ? Status() : renew_local();
  if (ready && (keys_.empty() || (withdrawn_ && caller_.dice.one_in(2)))) {
    ready = renew_remote();
  }
  if (!ready) {
    return ready;
  }
  const std::vector<Range> ranges = draw_ranges();
  is_put_ = !caller_.dice.one_in(3);
  ++serial_;
  const MutableBytes local = local_.region.bytes();
  for (const Span& span : is_put_ ? spans_ : std::vector<Span>()) {
    write_noise(local.subspan(span.offset, span.size), serial_, span.offset);
  }
  operation_ = caller_.new_operation(is_put_ ? "a put" : "a get");
  must_fail_ = withdrawn_;
  if (withdrawn_) {
    operation_->expected_errors.insert(Errc::bad_key);
  }
  // Backwards, so as to meet a peer that is still reading.
  operation_->on_end([local, spans = spans_, is_put = is_put_](const Status& status) {
    for (auto span = spans.rbegin(); (is_put || !status) && span != spans.rend(); ++span) {
      for (std::size_t end = span->offset + span->size; end > span->offset; end -= cell_size) {
        spoil(local.subspan(end - cell_size, cell_size));
      }
    }
  });
  start(ranges);
  return {};
}

void Slot::start(std::span<const Range> ranges) {
  const Session& session = caller_.session;
  const Deadline deadline = operation_->deadline;
  if (caller_.dice.one_in(5)) {
    operation_->end(is_put_ ? session.put_and_wait(ranges, deadline)
                            : session.get_and_wait(ranges, deadline));
    return;
  }
  const auto notify =
      caller_.dice.one_in(4) ? std::optional(sender_.notify_after(operation_)) : std::nullopt;
  caller_.submit(*operation_, [&] {
    TransferOptions options{completion_of(operation_), deadline, notify};
    return is_put_ ? session.put(ranges, std::move(options))
                   : session.get(ranges, std::move(options));
  });
}

void Slot::cancel() {
  if (operation_) {
    caller_.cancel(*operation_);
  }
}

void Slot::destroy_local() {
  if (operation_) {
    caller_.wait_a_moment(*operation_);
    operation_->expected_errors.insert(Errc::cancelled);
    operation_->on_end({});
  }
  local_.region = {};
  spoil(local_.heap);
}

Status Slot::withdraw_remote() {
  if (keys_.empty() || withdrawn_) {
    return {};
  }
  if (operation_) {
    caller_.wait_a_moment(*operation_);
    operation_->expected_errors.insert(Errc::bad_key);
  }
  const bool revocable = !remote_.heap.empty() || keys_.size() == 1;
  if (revocable && caller_.dice.one_in(2)) {
    for (const LentKey& lent : keys_) {
      if (Status revoked = remote_.region.revoke_and_wait(lent.key); !revoked) {
        return revoked;
      }
    }
  } else {
    remote_.region = {};
  }
  withdrawn_ = true;
  const MutableBytes memory = remote_.bytes();
  remote_at_withdrawal_.assign(memory.begin(), memory.end());
  spoil(memory);
  return {};
}

void Slot::finish() {
  if (operation_) {
    const Status status = caller_.wait_for(*operation_);
    operation_.reset();
    require(!status || !must_fail_, "a key worked after it had been withdrawn");
    const bool doubtful = !status && status.error().outcome() != Outcome::not_delivered;
    for (const Span& span : spans_) {
      if (is_put_ && status) {
        model_.write(serial_, span.offset, span.size);
      } else if (is_put_ && doubtful) {
        model_.maybe_write(serial_, span.offset, span.size);
      } else if (status && local_.region) {
        const MutableBytes got = local_.region.bytes().subspan(span.offset, span.size);
        model_.check(got, span.offset, "what a get has read");
        spoil(got);
      }
    }
    may_still_land_ = is_put_ && (status || doubtful) ? doubtful : may_still_land_;
  }
  check_memory();
}

void Slot::audit() {
  may_still_land_ = false;
  check_memory();
}

void Slot::check_memory() const {
  require(is_spoiled(local_.bytes()), "a local buffer was written after it was handed back");
  if (withdrawn_) {
    require(is_spoiled(remote_.bytes()), "a region was written after its keys were withdrawn");
    model_.check(remote_at_withdrawal_, 0, "a region whose keys were withdrawn");
  } else if (!may_still_land_) {
    model_.check(remote_.bytes(), 0, "the target of a put");
  }
}

}  // namespace railyard::soak
