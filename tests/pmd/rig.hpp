#pragma once

// Two nodes' worth of one driver, with no session layer and no threads: the test steps the slow
// path and polls both ports.

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pmd/in_flight.hpp"
#include "pmd/rail.hpp"
#include "pmd/same_host.hpp"
#include "pmd/tails.hpp"
#include "slowpath/listener.hpp"

namespace railyard::test {

/// The optional parts of the contract that a driver must offer. The suite fails if it offers fewer,
/// and if it offers more, since those would go untested.
struct Features {
  bool tails = false;
  bool lossless = false;
  bool wakes = false;  ///< a port has a descriptor to sleep on
  bool reads = false;
  bool writes_mappable = false;
  bool writes_plain = false;
  bool withdraws = false;  ///< a gate can end one group's access without a fence
  bool attaches = false;   ///< it reads plain memory by cross-memory attach
};

inline constexpr Features rdma_features{
    .lossless = true, .wakes = true, .reads = true, .writes_mappable = true, .writes_plain = true};

/// What a driver gives to join the suite.
struct Driver {
  pmd::OpenRails* open_rails = nullptr;
  /// Each as for `--net`. The first rail that it opens is used.
  std::string connector_net;
  std::string acceptor_net;
  Features features{};
  /// For an emulated device: tries fewer frame sizes.
  bool slow = false;
  /// Its network has been made to drop packets, so the rig sends again what does not come.
  bool loses = false;
  /// Its lanes are given keys.
  bool encrypted = false;
  /// Takes connections to the discovery port, for a driver that shares it.
  void (*adopt)(pmd::Rail&, Fd) = nullptr;
  std::string discovery_host = "127.0.0.1";
  Duration connect_timeout = std::chrono::seconds(60);
  pmd::PortSpec port{.numa_node = 0, .receive_credits = 64, .send_credits = 64};
};

inline constexpr pmd::LaneKeys connector_keys{.send = {std::byte{1}}, .receive = {std::byte{2}}};
inline constexpr pmd::LaneKeys acceptor_keys{connector_keys.receive, connector_keys.send};

/// Up to 4 MiB of fixed noise, which differs with `seed`.
std::string_view pattern(std::size_t seed, std::size_t size);
bool is_readable(int fd);

/// One end of a lane. It records what it is told, and fails the test if that breaks the contract.
class End final : public pmd::LaneUser, public pmd::TailUser {
 public:
  virtual ~End() = default;

  /// False if there is no room.
  bool try_send(std::string_view frame, pmd::Flush flush = pmd::Flush::now);
  /// Sends the start of the last claim, which is `frame`.
  void commit(std::string_view frame, pmd::Flush flush = pmd::Flush::now);
  bool try_send(std::string_view frame, std::string_view tail) const;
  /// On an ordered lane, whether any frame has come; on another, whether this one has.
  [[nodiscard]] bool has_candidate_for(std::string_view frame) const;
  /// Takes up to `tail_piece` bytes at a time, until the lane has no more.
  void receive_tail();
  void skip_tail();

  pmd::Lane* lane = nullptr;  ///< null once closed
  bool ordered = true;
  /// Null unless the lane is one whose sender must hold itself back.
  InFlight* outward = nullptr;
  InFlight* inward = nullptr;
  std::deque<std::string> frames;
  std::deque<std::string> tails;  ///< complete ones
  std::vector<std::uint64_t> cookies;
  std::size_t rejected_records = 0;
  std::optional<Error> closed;
  std::optional<std::uint64_t> batch_at_fault;

  std::size_t tail_piece = SIZE_MAX;
  /// Each runs inside the callback, after the recording.
  std::function<void()> after_frame = [] {};
  std::function<void()> when_tail = [this] { receive_tail(); };

 private:
  void on_frame(Bytes frame) override { on_frame_with_tail(frame, 0); }
  void on_frame_with_tail(Bytes frame, std::size_t tail_size) override;
  void on_tail() override;
  void on_copied(std::uint64_t cookie) override;
  void on_closed(const Error& reason) override;
  void on_rejected_record() override { ++rejected_records; }

  std::string tail_;
  std::size_t tail_missing_ = 0;
};

/// A rail, a port on it, and the port's worker.
class Host : Immovable {
 public:
  enum class Mode : std::uint8_t {
    polling,
    stopped,
    sleepy,  ///< sleeps whenever the port lets it, and polls again only when `fd` is readable
  };

  Host(EventLoop& loop, const Driver& driver, std::string_view net);

  End& attach(std::unique_ptr<pmd::Lane> lane);
  /// One turn of the worker. Says how much work it did.
  std::size_t step(Deadline now);
  [[nodiscard]] bool asleep() const;
  void send_again();
  /// Asks each lane whether it is cut, as a session does after a silence.
  void doubt_lanes();

  Listener discovery;
  pmd::RailContext context;
  std::unique_ptr<pmd::Rail> rail;
  std::deque<End> ends;
  std::shared_ptr<pmd::Port> port;
  Mode mode = Mode::polling;
  std::size_t work = 0;  ///< the sum over all polls
  InFlight in_flight;
  Host* peer = nullptr;
  std::size_t sent_again = 0;

 private:
  bool waiting_ = false;
};

struct Link {
  End& near;  ///< the end that connected
  End& far;
};

/// Whatever does not come true in time ends the test with an exception.
class Rig : Immovable {
 public:
  explicit Rig(const Driver& driver);

  std::size_t step();
  void until(std::string_view what, const std::function<bool()>& condition);
  /// Steps while the ports' clock runs through `time`, which takes little real time.
  void idle_for(Duration time);

  [[nodiscard]] std::optional<pmd::LaneKeys> if_encrypted(const pmd::LaneKeys& keys) const {
    return encrypted_ ? std::optional(keys) : std::nullopt;
  }
  [[nodiscard]] pmd::Route route() const;
  std::unique_ptr<pmd::Attempt> begin_connect(
      std::string_view ticket, Function<void(Result<pmd::Connection>)> on_done) const;
  /// Waits for the connector's result. The acceptor's lane goes to `accepted`.
  Result<pmd::Connection> connect(std::string_view ticket = "ticket");
  std::unique_ptr<pmd::Lane> take_accepted();
  /// A lane that is attached at both ends and has carried its first frame.
  Link link();

  /// Waits for room.
  void send(End& from, std::string_view frame, pmd::Flush flush = pmd::Flush::now);
  std::string receive(End& at);
  /// Whether `frame` is the next; on a lane that keeps no order, waits for it to come at all.
  [[nodiscard]] bool receives(End& at, std::string_view frame);
  /// Sends `pattern(0, size)`, `pattern(1, size)`... until room stops returning. Says how many.
  std::size_t fill(End& from, std::size_t size);

  std::unique_ptr<EventLoop> loop;
  Host connector;
  Host acceptor;
  unsigned lane_index = 0;  ///< for `route`

  // How `acceptor` admits lanes, unless the test replaces `acceptor.context.admit`.
  std::string acceptor_ticket = "welcome";
  std::vector<std::string> tickets_shown;
  std::deque<std::unique_ptr<pmd::Lane>> accepted;

 private:
  void make_up_for_loss(unsigned waits);

  bool loses_;
  bool encrypted_;
  Duration clock_lead_{};
};

}  // namespace railyard::test
