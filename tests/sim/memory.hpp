#pragma once

// The applications' memory, and what it must hold.

#include <deque>
#include <vector>

#include "sim/process.hpp"

namespace railyard::sim {

/// What an application writes over memory as soon as it has it back.
enum class Scribble : std::uint8_t { handed_back = 0xdd, revoked = 0xee };

/// Equal pages that peers can reach. One transfer at a time uses a page, so its content is known.
struct Window {
  struct Page {
    /// Null after a put whose outcome is unknown.
    const std::byte* content = nullptr;
    /// That put's session. Only its later puts are promised to land after it.
    const void* spoilt_by = nullptr;
    unsigned last_put = 0;
    bool busy = false;
  };

  /// As the peer left it, even once the owner has taken the memory back.
  [[nodiscard]] Bytes page_bytes(std::size_t index) const {
    return last_seen.subspan(offset_of(index), page_size);
  }
  [[nodiscard]] std::size_t offset_of(std::size_t index) const {
    return (slots.empty() ? index : slots[index]) * page_size;
  }

  std::size_t number = 0;
  std::size_t page_size = 0;
  std::vector<Page> pages{};
  MutableBytes bytes{};
  Bytes last_seen{};
  Region region{};          ///< if it has one to itself
  std::vector<Key> keys{};  ///< each opens all of it
  Lease lease{};
  std::vector<std::size_t> slots{};  ///< where in `bytes` each page of a lease lies
  std::uint64_t incarnation = 0;
  enum class State : std::uint8_t { open, revoking, revoked } state = State::open;
};

/// A word to which one thread of one session adds 1 at a time.
struct Tally : Window {
  std::uint64_t least = 0;  ///< what the answers so far prove it to be
  std::uint64_t most = 0;   ///< how many additions have ended other than "not delivered"
  unsigned next_id = 0;     ///< operations before this one are too late to succeed
};

/// One application's memory. Nothing is used twice in a run, so a stray write stays to be found.
class Memory : Immovable {
 public:
  static constexpr std::size_t arena_size = 64 * mib;
  static constexpr std::size_t largest_content = 4 * mib;

  Memory(World& world, Process& process, MutableBytes arena);

  /// Bytes that differ from all others of the run, and never change.
  Bytes fresh_content(std::size_t size);
  MutableBytes take(std::size_t size);
  MutableBytes copy_of(Bytes content);
  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] std::size_t offset_of(Bytes bytes) const {
    return static_cast<std::size_t>(bytes.data() - arena_.data());
  }
  /// From now on nothing may write to it.
  void scribble(MutableBytes bytes, Scribble with);

  Window& open_window(std::size_t pages, std::size_t page_size, unsigned keys);
  /// Its pages are scattered over two regions, around one that is not lent.
  Window& open_lease(std::size_t pages, std::size_t page_size);
  Tally& open_tally();
  /// By revoking its key, or by deregistering its region.
  void take_back(Window& window);
  /// The owner uses a page for something else.
  void rewrite(Window& window, std::size_t page);
  void check_page(const Window& window, std::size_t page) const;
  void check_all() const;
  /// Once every operation has ended.
  void check_tallies() const;

  std::deque<Window> windows;
  std::deque<Tally> tallies;

 private:
  void revoke(Window& window, std::size_t first_key);
  void take_back_lease(Window& window);
  void on_revoked(Window& window);

  World& world_;
  Process& process_;
  MutableBytes arena_;
  std::size_t used_ = 0;
  std::size_t next_content_;
  Region region_;
  std::vector<std::pair<Bytes, Scribble>> scribbled_;
};

inline bool same(Bytes one, Bytes other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

inline bool is_scribble(Bytes bytes, Scribble scribble) {
  return !bytes.empty() && bytes[0] == static_cast<std::byte>(scribble) &&
         same(bytes.subspan(1), bytes.first(bytes.size() - 1));
}

}  // namespace railyard::sim
