#pragma once

#include <optional>
#include <stop_token>

#include <railyard/function.hpp>

#include "base/immovable.hpp"
#include "files/protocol.hpp"

namespace railyard::files {

/// The end of a copy that is written. This class holds the client to the protocol, and its
/// subclasses do the storing. After a failure it is of no further use.
class Sink : Immovable {
 public:
  explicit Sink(bool recursive) : recursive_(recursive) {}
  virtual ~Sink() = default;

  [[nodiscard]] const Page& page() const { return page_; }
  /// Goes on to the next page. For each entry, returns how many bytes an earlier copy seems to have
  /// left, which the client compares with the source's before it relies on them.
  Result<std::vector<std::uint64_t>> offer(Page page);
  /// Of those bytes. Here and in `write`, `extent` lies within the page.
  Status read(const Extent& extent, MutableBytes into);
  /// Files come in order, and each in order from where the bytes that it keeps end.
  Status write(const Extent& extent, Bytes bytes);
  /// Returns once everything is on disk under its name.
  Status finish();

 private:
  /// Returns how many bytes of the entry are held.
  virtual Result<std::uint64_t> admit(std::uint32_t entry) = 0;
  virtual Status append(Bytes bytes) = 0;
  virtual Status end_copy() = 0;
  // A sink for one file, which holds nothing of it beforehand, needs none of these.
  virtual Status read_held(const Extent& /*extent*/, MutableBytes /*into*/) { return {}; }
  virtual Status begin_file(std::uint32_t /*entry*/, std::uint64_t /*kept*/) { return {}; }
  virtual Status end_file(std::uint32_t /*entry*/) { return {}; }
  virtual Status end_page() { return {}; }

  [[nodiscard]] bool may_come_next(const Entry& entry) const;
  void seek_file(std::size_t from);
  Status close_page();

  bool recursive_;
  std::optional<Entry> last_listed_;
  Page page_;
  std::vector<std::uint64_t> held_;
  std::size_t due_ = 0;                   ///< the entry that the next write is for
  std::optional<std::uint64_t> written_;  ///< of that entry, once it is begun
};

/// Repeats `attempt` while it says "try again", which means that another copy is writing `label`.
Status wait_for_other_copy(std::string_view label, const std::stop_token& stop,
                           const Function<Status()>& attempt);

}  // namespace railyard::files
