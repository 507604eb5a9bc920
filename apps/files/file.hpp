#pragma once

// The two ends of a copy, as both railyard and railyardd use them. Every call can block.

#include <fcntl.h>

#include <cstdint>
#include <memory>
#include <string>

#include <railyard/result.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"

namespace railyard::files {

/// Only these bits of a mode are copied: set-user-ID from a peer would be a gift of this account.
inline constexpr std::uint32_t permission_bits = 0777;

struct Attributes {
  std::uint64_t size = 0;
  std::uint32_t mode = 0;
};

/// Something open for reading or for writing.
class File : Immovable {
 public:
  /// `label` names it in errors.
  File(std::string label, Attributes attributes)
      : label_(std::move(label)), attributes_(attributes) {}
  virtual ~File() = default;

  [[nodiscard]] const Attributes& attributes() const { return attributes_; }

  /// All the bytes, or an error.
  Status read(std::uint64_t offset, MutableBytes into);
  /// Each write must begin where the one before it ended.
  Status write(std::uint64_t offset, Bytes bytes);
  /// Confirms that what was read is whole, or makes what was written the destination.
  virtual Status finish() = 0;

 protected:
  [[nodiscard]] const std::string& label() const { return label_; }
  Status check_all_written() const;

 private:
  Status check_range(std::uint64_t offset, std::size_t size) const;
  // The range has been checked. Both refuse by default.
  virtual Status read_range(std::uint64_t offset, MutableBytes into);
  virtual Status write_range(std::uint64_t offset, Bytes bytes);

  std::string label_;
  Attributes attributes_;
  std::uint64_t written_ = 0;
};

using OpenFile = Result<std::unique_ptr<File>>;

/// What `read_file` wants its descriptor opened with: a FIFO must not make that wait.
inline constexpr int read_flags = O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
/// Refuses all but a regular file.
OpenFile read_file(Fd file, std::string label);

/// A new file that takes the place of `name` when it is finished, and otherwise leaves no trace.
/// Refuses to replace all but a regular file. `directory` must be open for reading.
OpenFile replace_file(Fd directory, std::string name, std::string label, Attributes attributes);

}  // namespace railyard::files
