#pragma once

// What passes between the ends of a lane outside its segment: packets, descriptors and wake-ups.

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "base/fd.hpp"
#include "base/mapping.hpp"

namespace railyard::shm {

inline constexpr std::size_t max_packet_files = 2;

struct Packet {
  enum class State : std::uint8_t { arrived, none, hung_up };

  State state = State::none;
  /// A packet that is longer than the buffer is truncated.
  Bytes bytes{};
  /// An entry is empty if its file was not sent, or the process had no free descriptor for it.
  std::array<Fd, max_packet_files> files{};
};

/// Sends `bytes`, which must not be empty. Returns false, with errno set, if nothing was sent.
bool send_packet(const Fd& socket, Bytes bytes, std::span<const int> files = {});
Packet receive_packet(const Fd& socket, MutableBytes buffer);

/// A shared word that tells a spinning port to look at its sockets. Any thread may ring it.
class Doorbell {
 public:
  static Result<Fd> create_file();
  static Result<std::shared_ptr<Doorbell>> map(const Fd& file);
  explicit Doorbell(Mapping page) : page_(std::move(page)) {}

  void ring() { word().store(1, std::memory_order_release); }
  [[nodiscard]] bool rung() const { return word().load(std::memory_order_relaxed) != 0; }
  /// Call this before looking at the sockets, so that no wake-up is lost.
  void clear() { word().exchange(0); }

 private:
  using Word = std::atomic<std::uint64_t>;

  [[nodiscard]] Word& word() const { return *reinterpret_cast<Word*>(page_.bytes().data()); }

  Mapping page_;
};

/// A lane's socket, and the doorbells of the ports at its ends. Any thread may use it.
struct Channel {
  Fd socket;
  std::shared_ptr<Doorbell> own_doorbell;
  std::shared_ptr<Doorbell> peer_doorbell;

  /// Makes the peer's port poll the lane. Returns false, with errno set, if the kernel could not.
  [[nodiscard]] bool wake_peer() const;
  /// Makes both ports see the end of the socket.
  void hang_up() const;
};

}  // namespace railyard::shm
