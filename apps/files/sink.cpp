#include "files/sink.hpp"

#include <algorithm>
#include <thread>

#include "files/disk.hpp"

namespace railyard::files {
namespace {

/// Longer than a daemon takes, by default, to notice that the client of a copy is gone.
constexpr Duration patience_with_others = std::chrono::seconds(30);
constexpr Duration pause_between_attempts = std::chrono::milliseconds(20);

/// The order of a walk that goes depth first.
bool precedes(std::string_view path, std::string_view other) {
  const auto rank = [](char byte) { return byte == '/' ? 0 : static_cast<unsigned char>(byte); };
  return std::ranges::lexicographical_compare(path, other, {}, rank, rank);
}

}  // namespace

/// So no path comes twice, and each lies in a directory that was listed.
bool Sink::may_come_next(const Entry& entry) const {
  if (!last_listed_) {
    return entry.path.empty() && (recursive_ || entry.kind == Kind::file);
  }
  const Entry& last = *last_listed_;
  const std::string_view parent = parent_of(entry.path);
  const bool parent_is_open =
      parent == last.path ? last.kind == Kind::directory
                          : parent.empty() || last.path.starts_with(std::string(parent) + '/');
  return parent_is_open && precedes(last.path, entry.path);
}

Result<std::vector<std::uint64_t>> Sink::offer(Page page) {
  if (auto closed = close_page(); !closed) {
    return closed.error();
  }
  for (const Entry& entry : page) {
    if (!may_come_next(entry)) {
      return fail(Errc::protocol, "{} is out of place in the listing", quote_path(entry.path));
    }
    last_listed_ = entry;
  }
  page_ = std::move(page);
  held_.clear();
  for (std::uint32_t entry = 0; entry < page_.size(); ++entry) {
    const auto held = admit(entry);
    if (!held) {
      return held.error();
    }
    held_.push_back(*held);
  }
  seek_file(0);
  return held_;
}

Status Sink::read(const Extent& extent, MutableBytes into) {
  const bool untouched = extent.entry > due_ || (extent.entry == due_ && !written_);
  if (!untouched || extent.size == 0 || extent.offset + extent.size > held_[extent.entry]) {
    return fail(Errc::out_of_range, "an extent lies outside the bytes that are held");
  }
  return read_held(extent, into);
}

Status Sink::write(const Extent& extent, Bytes bytes) {
  const std::uint64_t size = page_[extent.entry].size;
  const std::uint64_t held = held_[extent.entry];
  // What has the full size may be a finished file, which is kept whole or not at all.
  const bool may_begin =
      held == size ? extent.offset == 0 || extent.offset == size : extent.offset <= held;
  if (extent.entry != due_ || (written_ ? extent.offset != *written_ : !may_begin)) {
    return fail(Errc::protocol, "the write at byte {} of entry {} is out of order", extent.offset,
                extent.entry);
  }
  Status status = written_ ? Status() : begin_file(extent.entry, extent.offset);
  if (status && !bytes.empty()) {
    status = append(bytes);
  }
  written_ = extent.offset + extent.size;
  if (!status || written_ != size) {
    return status;
  }
  seek_file(due_ + 1);
  return end_file(extent.entry);
}

Status Sink::finish() {
  if (!last_listed_) {
    return fail(Errc::protocol, "nothing was listed");
  }
  const Status closed = close_page();
  return closed ? end_copy() : closed;
}

void Sink::seek_file(std::size_t from) {
  for (due_ = from; due_ < page_.size() && page_[due_].kind != Kind::file; ++due_) {
  }
  written_.reset();
}

Status Sink::close_page() {
  if (due_ < page_.size()) {
    return fail(Errc::protocol, "only {} of the {} bytes of entry {} were written",
                written_.value_or(0), page_[due_].size, due_);
  }
  return end_page();
}

Status wait_for_other_copy(std::string_view label, const std::stop_token& stop,
                           const Function<Status()>& attempt) {
  for (const Deadline deadline = after(patience_with_others); Clock::now() < deadline;) {
    if (Status status = stop.stop_requested() ? Error(Errc::cancelled) : attempt();
        !status.try_again()) {
      return status;
    }
    std::this_thread::sleep_for(pause_between_attempts);
  }
  return fail(Errc::in_use, "another copy is writing {}; try again when it has ended",
              quote_path(label));
}

}  // namespace railyard::files
