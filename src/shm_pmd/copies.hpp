#pragma once

// One-sided copies: by cross-memory attach from ordinary memory, and by memcpy for shared files.

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shm_pmd/gate.hpp"

namespace railyard::shm {

/// A random word in a process's private memory. Reading it there proves that we may attach, and
/// that the process id still names that process.
struct AttachToken {
  std::uint64_t address = 0;  ///< 0 if the process does not take part in attach
  std::uint64_t value = 0;
};

/// What cross-memory attach needs, in both directions.
struct Attachment {
  /// The word that the peer reads. Null if attach is turned off.
  std::unique_ptr<const std::uint64_t> own_word;
  pid_t peer = 0;
  AttachToken peer_token;
};

/// The one-sided half of a lane, for the lane's worker.
class Copier : Immovable {
 public:
  /// Tries to attach to the peer, and tells it the result.
  Copier(const Gate& gate, const Channel& channel, Attachment attachment);

  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory);
  /// Whether importing this memory needs a file, which may still be in the socket.
  static bool needs_file(const pmd::RemoteMemory& memory);
  /// Keeps the file of a packet from the peer's `expose` until it is imported.
  void keep_file(Packet packet);
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size);
  [[nodiscard]] pmd::MappedMemory mapping_of(const pmd::Import& import) const;

  void expect_cold_pages() { cold_ = true; }
  pmd::CopyState read(std::span<const pmd::Copy> copies);
  pmd::CopyState write(std::span<const pmd::Copy> copies);

  [[nodiscard]] std::uint64_t stamp(unsigned group) const;
  [[nodiscard]] bool stands(std::uint64_t stamp) const;

 private:
  struct File {
    std::uint64_t serial;
    Fd fd;
  };

  Fd take_file(std::uint64_t serial);
  [[nodiscard]] bool exposed(std::span<const pmd::Copy> copies, Rights right) const;
  bool read_attached(std::span<const pmd::Copy> copies);

  Side& ours_;
  const Side& theirs_;
  const Channel& channel_;
  Attachment attachment_;
  bool attaches_;
  bool cold_ = false;
  std::uint64_t files_sent_ = 0;
  std::vector<File> files_;
};

}  // namespace railyard::shm
