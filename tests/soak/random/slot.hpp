#pragma once

#include <vector>

#include "soak/random/contents.hpp"
#include "soak/random/messages.hpp"

namespace railyard::soak {

/// A region of `largest_transfer` bytes, which is allocated by the library or registered.
struct Memory {
  static Result<Memory> make(Node& node, bool allocated);

  /// Once the region is destroyed, only memory that was registered is left.
  [[nodiscard]] Bytes bytes() const { return region ? region.bytes() : Bytes(heap); }
  MutableBytes bytes() { return region ? region.bytes() : MutableBytes(heap); }

  std::vector<std::byte> heap;  ///< empty if it was allocated
  Region region;
};

/// A region at each end of a session, with at most one put or get between them at a time, since
/// those that overlap are unordered.
class Slot {
 public:
  Slot(Caller& caller, Sender& sender, Node& client, Node& server)
      : caller_(caller), sender_(sender), client_(client), server_(server) {}

  // These fail only if a node has stopped.

  /// Begins a put or get, after the last has ended.
  Status transfer();
  /// Makes every key useless, by revoking them or by destroying the server's region.
  Status withdraw_remote();

  void cancel();
  void destroy_local();
  [[nodiscard]] bool busy() const { return operation_ && !operation_->ended(); }
  /// Waits for the put or get, and judges what it has done.
  void finish();
  /// Comes after both nodes have stopped.
  void audit();

 private:
  struct LentKey {
    Key key;
    std::size_t offset;  ///< in the region
  };
  struct Span {
    std::size_t offset;
    std::size_t size;
  };

  Status renew_local();
  Status renew_remote();
  std::vector<Range> draw_ranges();
  void start(std::span<const Range> ranges);
  void check_memory() const;

  Caller& caller_;
  Sender& sender_;
  Node& client_;
  Node& server_;
  Memory local_;
  Memory remote_;
  std::vector<LentKey> keys_;
  bool withdrawn_ = false;
  std::vector<std::byte> remote_at_withdrawal_;
  MemoryModel model_;
  bool may_still_land_ = false;  ///< whether a put has failed since the last that succeeded

  // The latest put or get. Its spans have the same offsets at both ends.
  SharedOperation operation_;
  std::uint32_t serial_ = 0;
  bool is_put_ = false;
  bool must_fail_ = false;
  std::vector<Span> spans_;
};

}  // namespace railyard::soak
