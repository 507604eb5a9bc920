#include "files/committer.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/descriptors.hpp"

namespace railyard::files {
namespace {

constexpr std::uint64_t synced_alone = 8 * mib;
constexpr std::uint64_t max_waiting_bytes = 64 * mib;
constexpr std::size_t max_waiting_files = 1024;

/// Over all the copies of this process. Each keeps itself open, and at worst a directory too.
std::atomic<std::size_t> all_waiting_files = 0;

std::size_t descriptors_to_spare() { return descriptor_limit() / 4; }

/// Elsewhere, as on FUSE, syncfs may succeed and do nothing.
bool syncs_as_a_whole(const Fd& directory) {
  constexpr std::array<std::uint32_t, 6> known = {EXT4_SUPER_MAGIC,  XFS_SUPER_MAGIC,
                                                  BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
                                                  TMPFS_MAGIC,       OVERLAYFS_SUPER_MAGIC};
  struct statfs found{};
  return ::fstatfs(directory.get(), &found) == 0 &&
         std::ranges::count(known, static_cast<std::uint32_t>(found.f_type)) != 0;
}

}  // namespace

Result<Committer::FileSystem*> Committer::file_system_of(const Place& place) {
  struct stat found{};
  if (::fstat(place.at(), &found) != 0) {
    return cannot("examine", place.label);
  }
  const auto [known, added] = file_systems_.try_emplace(found.st_dev);
  if (added && syncs_as_a_whole(*place.directory)) {
    known->second = {Fd(::openat(place.at(), ".", directory_flags))};
  }
  return &known->second;
}

Status Committer::prepare(const Place& place) {
  const auto file_system = file_system_of(place);
  return file_system ? Status() : file_system.error();
}

Result<bool> Committer::share_sync(const Place& place) {
  if (!sharing_) {
    return false;
  }
  const auto file_system = file_system_of(place);
  if (!file_system || !(*file_system)->directory) {
    return file_system ? Result<bool>(false) : file_system.error();
  }
  (*file_system)->label = place.label;
  (*file_system)->dirty = true;
  return true;
}

Status Committer::sync(const Place& place, const Fd& file) {
  const auto shared = share_sync(place);
  if (!shared) {
    return shared.error();
  }
  return *shared ? Status() : sync_to_disk(file, place.label);
}

Status Committer::publish(Partial partial) {
  const auto shared = partial.size() < synced_alone ? share_sync(partial.goal()) : false;
  if (!shared) {
    return shared.error();
  }
  if (!*shared) {
    partial.discard();  // should the sync fail
    const Status synced = sync_to_disk(partial.file(), partial.goal().label);
    return synced ? name(partial) : synced;
  }
  static const std::size_t budget = descriptors_to_spare();
  waiting_bytes_ += partial.size();
  waiting_.push_back(std::move(partial));
  const bool full = ++all_waiting_files >= budget || waiting_.size() >= max_waiting_files ||
                    waiting_bytes_ >= max_waiting_bytes;
  return full ? commit() : Status();
}

Status Committer::commit() {
  Status status = waiting_.empty() ? Status() : flush();
  for (Partial& partial : waiting_) {
    partial.discard();  // unless it gets its name
    status = status ? name(partial) : status;
  }
  all_waiting_files -= waiting_.size();
  waiting_.clear();
  waiting_bytes_ = 0;
  return status;
}

Status Committer::flush() {
  for (auto& [device, file_system] : file_systems_) {
    if (std::exchange(file_system.dirty, false) && ::syncfs(file_system.directory.get()) != 0) {
      return cannot("write", file_system.label);
    }
  }
  return {};
}

Status Committer::name(Partial& partial) {
  const auto mode_changed = partial.publish();
  if (!mode_changed) {
    return mode_changed.error();
  }
  return *mode_changed ? sync(partial.goal(), partial.file()) : Status();
}

}  // namespace railyard::files
