// Workers that all send as fast as they may to one other, through one port of a switch.

#include <algorithm>
#include <deque>
#include <numeric>

#include <gtest/gtest.h>

#include <railyard/log.hpp>

#include "discovery/peer_activity.hpp"
#include "lcore/eal.hpp"
#include "session/session_core.hpp"
#include "sim/process.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t ten_gbit = 1250;
constexpr Duration warm_up = 10ms;
constexpr Duration measured_time = 50ms;

struct Setting {
  std::size_t senders = 32;
  std::size_t switch_queue = 128 * kib;
  std::size_t message_size = 16 * kib;
  unsigned loss_percent = 0;
};

/// Both the application and a slow path that has nothing to do: every session has its one lane.
class Incast final : Application, SessionControl {
 public:
  Incast(const Setting& setting, std::uint64_t seed)
      : world_(seed, false, coverage_), message_(setting.message_size), received_(setting.senders) {
    set_log_level(LogLevel::error);
    or_throw(start_eal());
    Rail rail = Rail::draw(world_.random, NetType::dpdk, 0);
    rail.capabilities.packet_size = 1458;
    rail.latency = 5us;
    rail.bytes_per_microsecond = ten_gbit;
    rail.room = mib;
    rail.switch_queue = setting.switch_queue;
    rail.loss_percent = setting.loss_percent;
    while (processes_.size() <= setting.senders) {
      Worker& worker = workers_.emplace_back(0);
      worker.application = this;
      worker.slow_path = this;
      processes_.emplace_back(world_, static_cast<char>('A' + processes_.size()), worker,
                              std::vector{rail}, 1us);
    }
    for (std::uint32_t sender = 0; sender < setting.senders; ++sender) {
      connect(sender);
    }
  }
  ~Incast() override {
    for (const SessionRef& session : sessions_) {
      session->abort(Errc::closed);
    }
    run_for(warm_up);
    for (Process& process : processes_) {
      process.host().stop();
    }
  }

  /// For each sender, the share of the switch port's rate that arrived as its payload.
  std::vector<double> measure() {
    run_for(warm_up);
    std::ranges::fill(received_, 0);
    run_for(measured_time);
    EXPECT_EQ(world_.broken().value_or(""), "");
    std::vector<double> shares(received_.size());
    std::ranges::transform(received_, shares.begin(), [](std::size_t bytes) {
      return static_cast<double>(bytes) / (ten_gbit * (measured_time / 1us));
    });
    return shares;
  }

  [[nodiscard]] std::uint64_t switch_drops() const {
    return coverage_.counts[static_cast<std::size_t>(Seen::switch_drops)];
  }

 private:
  void connect(std::uint32_t sender) {
    Process& from = processes_[sender];
    Process& to = processes_.back();
    const auto near = std::make_shared<End>(world_, from.nic, from.rails[0], sender + 1);
    const auto far = std::make_shared<End>(world_, to.nic, to.rails[0], sender + 1);
    fabric_.connect(near, far);
    attach(from, near, SessionCore::Role::connector, bytes_of(sender));
    attach(to, far, SessionCore::Role::acceptor, {});
  }

  void attach(Process& process, const std::shared_ptr<End>& end, SessionCore::Role role,
              Bytes greeting) {
    const SessionRef session = SessionCore::create(process.worker.host, role, "the peer", greeting);
    sessions_.push_back(session);
    session->join();
    session->attach({.id = end->id,
                     .port = {0, process.port, false},
                     .lane = std::make_unique<Lane>(world_, end),
                     .counters = process.counters,
                     .config = {},
                     .info = {},
                     .peer_max_message_size = max_message_size,
                     .activity = std::make_shared<PeerActivity>()});
    process.nic.has_work = true;
  }

  void run_for(Duration time) {
    for (const Deadline limit = world_.now() + time; world_.now() < limit;) {
      End* const end = fabric_.next();
      Process& process = *std::ranges::min_element(processes_, {}, &Process::next_poll);
      const Deadline arrival = end != nullptr ? end->due() : no_deadline;
      world_.advance_to(std::min({arrival, process.next_poll(), limit}));
      arrival <= world_.now() ? fabric_.advance(*end) : process.poll();
    }
  }

  void on_accept(const Session& session, Bytes greeting) override {
    session.set_user_data(std::make_shared<std::uint32_t>(load<std::uint32_t>(greeting.data())));
  }
  void on_session(const Session& session, SessionEvent event) override {
    const bool sends = session.user_data() == nullptr && event != SessionEvent::down;
    for (unsigned count = 0; sends && count < 4096 && session.send(0, message_); ++count) {
    }
  }
  void on_message(HandlerId /*id*/, const Message& message) override {
    received_[*static_cast<std::uint32_t*>(message.session().user_data())] +=
        message.payload().size();
  }
  void on_call(HandlerId /*id*/, const Message& /*message*/, Responder /*responder*/) override {}

  void on_answer(SessionRef /*session*/, LaneId /*lane*/) override {}
  void on_closed(SessionRef /*session*/, LaneId /*lane*/, std::optional<Error> /*why*/) override {}
  void on_stalled(SessionRef /*session*/, LaneId /*lane*/, Duration /*silence*/) override {}
  void on_silent(SessionRef /*session*/, Duration /*silence*/) override {}
  void on_bulk(SessionRef /*session*/) override {}
  void on_busy(SessionRef /*session*/, LaneId /*lane*/) override {}
  void park(SessionRef /*session*/) override {}
  void reopen(SessionRef /*session*/) override {}
  void serve_gpus(SessionRef /*session*/, const Gpus& /*gpus*/) override {}
  void forget(SessionRef /*session*/, bool /*tell_peer*/) override {}

  Coverage coverage_;
  World world_;
  Fabric fabric_;
  std::deque<Worker> workers_;
  std::deque<Process> processes_;  ///< the last receives
  std::vector<SessionRef> sessions_;
  Buffer message_;
  std::vector<std::size_t> received_;
};

double sum_of(const std::vector<double>& shares) {
  return std::accumulate(shares.begin(), shares.end(), 0.0);
}

TEST(Bottleneck, IsFilledAndSharedByManySenders) {
  for (const std::size_t queue : {32 * kib, 128 * kib, 512 * kib}) {
    for (const std::size_t size : {std::size_t{1400}, 16 * kib}) {
      Incast incast({.switch_queue = queue, .message_size = size}, queue + size);
      const std::vector<double> shares = incast.measure();
      const double least = std::ranges::min(shares) * static_cast<double>(shares.size());
      fmt::print("queue {} KiB, messages of {} bytes: {:.1f}% full, least share {:.2f}\n",
                 queue / kib, size, 100 * sum_of(shares), least);
      EXPECT_GE(sum_of(shares), 0.85);
      EXPECT_GE(least, 0.5);
      EXPECT_GT(incast.switch_drops(), 0U) << "the switch was no bottleneck";
    }
  }
}

TEST(Bottleneck, IsFilledByOneSenderWhomRandomLossOnlySlows) {
  const double lossless = sum_of(Incast({.senders = 1}, 1).measure());
  const double lossy = sum_of(Incast({.senders = 1, .loss_percent = 1}, 1).measure());
  fmt::print("one sender: {:.1f}% full, and {:.1f}% at 1% loss\n", 100 * lossless, 100 * lossy);
  EXPECT_GE(lossless, 0.85);
  // Mathis's bound for Reno is about a half here, before any of this network's reordering.
  EXPECT_GE(lossy, 0.3);
}

}  // namespace
}  // namespace railyard::sim
