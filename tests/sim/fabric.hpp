#pragma once

// The network: what becomes of bytes between one end of a lane and the other.

#include <array>
#include <list>
#include <vector>

#include "base/nid.hpp"
#include "pmd/lane.hpp"
#include "pmd/same_host.hpp"
#include "session/control.hpp"
#include "sim/world.hpp"

namespace railyard::sim {

/// One NIC and its cable. The type says how its lanes behave: as shared memory, as an RC queue pair
/// (`o2ib`), as datagrams (`efa`), as Ethernet behind a switch (`dpdk`) or as a byte stream
/// (`tcp`).
struct Rail {
  static Rail draw(Random& random, NetType type, std::uint16_t id);
  [[nodiscard]] bool is(NetType type) const { return net.type == type; }
  [[nodiscard]] bool has_datagrams() const { return is(NetType::efa) || is(NetType::dpdk); }
  [[nodiscard]] Duration time_for(std::size_t bytes) const {
    return Duration(bytes * 1000 / bytes_per_microsecond);
  }

  std::uint16_t id = 0;
  Net net{};
  pmd::Capabilities capabilities{};
  Duration latency{};
  Duration retry_time{};
  Duration longest_fence{};
  std::size_t bytes_per_microsecond = 0;
  std::size_t room = 0;  ///< of each lane, in bytes
  unsigned loss_percent = 0;
  /// By key. Each rail has its own, since a large region is registered with all of them at once.
  std::vector<bool> registered{};
  Deadline busy_until{};
  /// The bytes that may wait in the switch for this rail, from all senders. More are dropped.
  std::size_t switch_queue = 0;
  Deadline switch_busy_until{};
  unsigned lanes = 1;
  bool lanes_are_set = true;

  // Faults may overlap, so each is a count.
  unsigned mute = 0;
  unsigned deaf = 0;
  unsigned narrow = 0;  ///< passes only small packets
  unsigned noisy = 0;   ///< loses, repeats and corrupts datagrams
  unsigned slow = 0;
  unsigned down = 0;
  unsigned removed = 0;
  unsigned priority = 0;
  Fault drill{};
  Deadline paused_until{};  ///< as by flow control: nothing is lost, and nothing arrives
};

struct Packet {
  enum class Type : std::uint8_t { frame, tail, write, read, copied, hang_up };

  [[nodiscard]] MutableBytes bytes() const { return {data.get(), size}; }
  void fill(Bytes from);

  Type type = Type::frame;
  std::size_t size = 0;
  std::unique_ptr<std::byte[]> data{};  // NOLINT(*-c-arrays): a vector would zero it
  std::size_t tail_size = 0;
  pmd::Copy copy{};
  std::optional<std::uint64_t> cookie{};  ///< on the last copy of a batch
  Deadline due{};
  unsigned retries = 0;
  bool switched = false;
};

/// What the network can reach of a process.
struct Nic {
  char name = '?';
  bool has_work = false;
  unsigned corrupt_frames = 0;  ///< that were sent to it
  /// Called in the middle of a read of a lent buffer, where the process may be frozen.
  Function<void(const std::byte* source)> in_mid_read{};
};

/// One end of a lane, and the packets that it has sent. It outlives its `pmd::Lane`, as they may.
class End final : public pmd::Gate, public pmd::LentReads {
 public:
  End(World& world, Nic& own_nic, Rail& own_rail, LaneId lane)
      : nic(own_nic), rail(own_rail), id(lane), world_(world) {}

  bool withdraw(pmd::GroupMask groups) override;
  void fence() override;
  pmd::LentReads* lent_reads() override { return this; }
  [[nodiscard]] bool is_being_read() const override { return peers_read == Read::awaited; }
  void disown_read() override { peers_read = is_being_read() ? Read::disowned : peers_read; }

  /// If not, the NIC has work when there is.
  bool has_room();
  void hold(Packet packet);
  void flush();
  void consume();
  /// Begins the fence, which may take a while.
  void stop(const Error& why);
  [[nodiscard]] bool retries_in_vain() const;

  [[nodiscard]] Deadline due() const { return due_; }
  void advance();
  [[nodiscard]] bool is_over() const { return stopped && flying_.empty(); }

  Nic& nic;
  Rail& rail;
  const LaneId id;
  End* peer = nullptr;
  std::list<Packet> inbox;
  std::array<std::atomic<std::uint64_t>, pmd::exposure_groups> generations{};
  /// Of a buffer that this end has lent.
  enum class Read : std::uint8_t { none, under_way, awaited, disowned } peers_read = Read::none;
  std::optional<std::uint64_t> batch_at_fault;
  std::optional<Error> reason;  ///< from when it begins to stop
  bool fenced = false;          ///< it can no longer touch its process's memory
  bool stopped = false;
  bool room_returned = false;

 private:
  [[nodiscard]] bool is_full() const;
  void launch_datagram();
  void fly(std::list<Packet>& from);
  void enter_switch();
  void arrive();
  bool has_local_memory(const std::list<Packet>& from);
  void await_read();
  bool touch_memory(Packet& packet);
  void acknowledge();
  void retry(Packet& packet);
  void release(std::list<Packet>& list);
  void offer_room();
  void cut_off();
  void land_writes_at(Deadline time);
  [[nodiscard]] Deadline due_of(const std::list<Packet>& list) const;
  void plan();

  World& world_;
  std::list<Packet> held_;
  std::list<Packet> flying_;
  std::list<Packet> unacknowledged_;
  std::size_t bytes_out_ = 0;
  std::size_t bytes_in_ = 0;
  bool starved_ = false;
  Deadline stops_at_ = no_deadline;
  Deadline due_ = no_deadline;
};

/// Whether a packet of this size gets from one rail to the other now.
bool passes(const Rail& from, const Rail& to, std::size_t size = 0);

class Fabric : Immovable {
 public:
  void connect(const std::shared_ptr<End>& one, const std::shared_ptr<End>& other);
  /// Null if nothing is on its way.
  [[nodiscard]] End* next() const;
  void advance(End& end);

 private:
  std::vector<std::shared_ptr<End>> ends_;
  std::vector<End*> live_;
};

}  // namespace railyard::sim
