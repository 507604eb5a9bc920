#pragma once

#include <deque>
#include <map>

#include "base/immovable.hpp"
#include "files/partial.hpp"

namespace railyard::files {

/// Puts files on disk, and only then gives them their names. Many small files share one sync of
/// their file system, which is far quicker than an fsync of each.
class Committer : Immovable {
 public:
  /// What is whole is not thrown away.
  ~Committer() { (void)commit(); }

  /// From now on, syncs are shared. A few files are better off not waiting for others' writes.
  void expect_many() { sharing_ = true; }
  /// Comes before anything is written in the directory of `place`, since a shared sync is sure to
  /// report only the failures that follow.
  Status prepare(const Place& place);
  /// `file`, which is in the directory of `place` or is that directory, will be on disk after
  /// `flush`.
  Status sync(const Place& place, const Fd& file);
  /// It will have its name after `commit`. The caller then syncs its directory.
  Status publish(Partial partial);
  Status commit();
  Status flush();

 private:
  struct FileSystem {
    Fd directory{};  ///< closed unless syncs can be shared
    std::string label{};
    bool dirty = false;
  };

  /// True if the next `flush` will cover `place`.
  Result<bool> share_sync(const Place& place);
  Result<FileSystem*> file_system_of(const Place& place);
  Status name(Partial& partial);

  bool sharing_ = false;
  std::map<dev_t, FileSystem> file_systems_;
  std::deque<Partial> waiting_;
  std::uint64_t waiting_bytes_ = 0;
};

}  // namespace railyard::files
