// Carries packets between the processes of a fabric, over Unix sockets in the hosts' folders.
#pragma once

#include <deque>
#include <initializer_list>

#include "core/fabric.hpp"

namespace vnic {

/// Never reused. Zero is none.
using LinkId = std::uint64_t;

/// A link loses nothing and keeps order while both its processes live: disorder is added above it.
class Wire {
 public:
  static constexpr std::size_t max_payload = std::size_t{64} << 10;
  static constexpr std::size_t max_header = 256;

  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void on_packet(LinkId link, Bytes packet) = 0;
    /// The process at the far end has ended, and all that it sent has been delivered.
    virtual void on_hangup(LinkId link) = 0;
  };

  /// Wires of the same protocol reach each other.
  Wire(const Fabric& fabric, std::string protocol, Receiver& receiver);

  /// Zero if that process has ended.
  LinkId link_to(std::uint16_t host, std::uint32_t process);

  /// Sends the parts as one packet, and never waits. A link that has ended drops it.
  void send(LinkId id, std::initializer_list<Bytes> parts);

  /// Does a bounded amount of work, and says whether there was any.
  bool poll();
  /// Readable when poll() has work.
  [[nodiscard]] int descriptor() const { return epoll_.get(); }

 private:
  struct Link {
    Fd socket;
    std::deque<std::vector<std::byte>> backlog;
  };

  [[nodiscard]] Fd open_sockets_of(std::uint16_t host) const;
  [[nodiscard]] std::string socket_name(const Fd& folder, std::uint32_t process) const;
  LinkId add(Fd socket);
  void watch(int operation, int fd, LinkId id, std::uint32_t events) const;
  void flush(LinkId id, Link& link);
  void receive(LinkId id, const Link& link);

  const Fabric& fabric_;
  std::string protocol_;
  Receiver& receiver_;
  Fd epoll_;
  Fd listener_;
  std::map<LinkId, Link> links_;
  std::map<std::pair<std::uint16_t, std::uint32_t>, LinkId> dialled_;
  LinkId last_link_ = 0;
  std::vector<std::byte> inbox_ = std::vector<std::byte>(max_header + max_payload);
};

}  // namespace vnic
