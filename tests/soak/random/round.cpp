#include "soak/random/round.hpp"

#include <poll.h>

#include <array>
#include <iostream>
#include <latch>
#include <thread>

#include "soak/protocol.hpp"
#include "soak/random/slot.hpp"

namespace railyard::soak {
namespace {

/// The first has a worker and a session of its own. The others share a session, over the rings.
constexpr std::uint32_t player_count = 3;
constexpr std::size_t steps_before_the_end = 150;
constexpr std::size_t steps_after_the_end = 10;
constexpr int longest_sleep_ms = 10;

/// Small limits are reached in a short round.
Config draw_config(Dice& dice, std::uint64_t seed) {
  constexpr std::array nets = {"shm", "tcp0(lo)", "shm(;attach=off)"};
  const std::initializer_list<std::pair<const char*, const char*>> drawn = {
      {"net", nets.at(seed % nets.size())},
      {"queue-depth", dice.pick({"4", "1024"})},
      {"send-budget", dice.pick({"1M", "64M"})},
      {"receive-budget", dice.pick({"1M", "256M"})},
      {"checksums", dice.pick({"false", "true"})}};
  Config config;
  std::cout << "seed " << seed;
  for (const auto& [name, value] : drawn) {
    must(config.set(name, value));
    std::cout << ", " << name << ' ' << value;
  }
  std::cout << '\n' << std::flush;
  must(config.set("no-auth", "true"));

  // A busy machine must not pass for a dead peer.
  for (const char* const name : {"connect-timeout", "peer-timeout"}) {
    must(config.set(name, "5m"));
  }
  return config;
}

Node start_client(Config config) {
  must(config.set("workers", "2"));
  return must(Node::start(config));
}

/// Sleeps when there is no work, since there are more threads than a small machine has CPUs.
void poll_once(const Worker& worker) {
  if (worker.poll() == 0 && worker.prepare_wait()) {
    pollfd wanted{.fd = worker.fd(), .events = POLLIN, .revents = 0};
    ::poll(&wanted, 1, longest_sleep_ms);
  }
}

class Round {
 public:
  Round(const Config& config, Dice dice)
      : server_(must(Node::start(config))), client_(start_client(config)), dice_(dice) {}

  void play() {
    std::vector<std::jthread> threads;
    threads.emplace_back(&Round::serve, this, Dice(dice_.seed()));
    listening_.wait();
    threads.emplace_back(&Round::poll_shared_session, this);
    for (std::uint32_t index = 0; index < player_count; ++index) {
      threads.emplace_back(&Round::run_player, this, index, Dice(dice_.seed()));
    }
    due_.wait();
    end_in_some_way();
    finished_.wait();
    std::ignore = client_.shutdown(Clock::now());
    std::ignore = server_.shutdown(Clock::now());
    stopped_ = true;
  }

 private:
  Session connect(const Worker& worker) {
    Session session = must(worker.connect(server_.address()));
    must(session.flush_and_wait());
    return session;
  }

  void serve(Dice dice) {
    const Worker worker = must(server_.attach(Pinning::leave));
    MessageServer handlers(worker, inboxes_);
    listening_.count_down();
    while (!stopped_) {
      handlers.attend_to_calls();
      if (dice.one_in(50)) {
        std::this_thread::sleep_for(dice.moment());  // as a worker that is busy elsewhere
      }
      poll_once(worker);
    }
  }

  void poll_shared_session() {
    const Worker worker = must(client_.attach(Pinning::leave));
    shared_session_ = connect(worker);
    connected_.count_down();
    while (!stopped_) {
      poll_once(worker);
    }
  }

  void run_player(std::uint32_t index, Dice dice) {
    std::optional<Worker> worker;
    if (index == 0) {
      worker = must(client_.attach(Pinning::leave));
      own_session_ = connect(*worker);
    }
    connected_.arrive_and_wait();
    Caller caller{stage_, worker ? own_session_ : shared_session_, worker, dice};
    Sender sender(caller, index, inboxes_.at(index));
    std::array<Slot, 2> slots = {Slot(caller, sender, client_, server_),
                                 Slot(caller, sender, client_, server_)};
    for (std::size_t step = 0, late_steps = 0; late_steps < steps_after_the_end; ++step) {
      if (step == steps_before_the_end) {
        due_.count_down();
      }
      late_steps += stage_ == Stage::running ? 0U : 1U;
      if (const Status taken = take_step(caller.dice, sender, slots); !taken) {
        require(stage_ != Stage::running, taken.error().message());
      }
    }
    std::ranges::for_each(slots, &Slot::finish);
    sender.finish();
    finished_.count_down();
    caller.wait_until([this] { return stopped_.load(); });
    std::ranges::for_each(slots, &Slot::audit);
    sender.audit();
  }

  static Status take_step(Dice& dice, Sender& sender, std::span<Slot> slots) {
    sender.collect();
    if (!dice.one_in(3)) {
      return move_memory(dice, slots[dice.below(slots.size())]);
    }
    if (dice.one_in(8)) {
      const bool flushed = sender.flush();
      require(!flushed || std::ranges::none_of(slots, &Slot::busy),
              "a flush succeeded before an earlier put or get had ended");
      return {};
    }
    (sender.*dice.pick({&Sender::send, &Sender::send_without_ending, &Sender::call}))();
    if (dice.one_in(4)) {
      sender.cancel();
    }
    return {};
  }

  static Status move_memory(Dice& dice, Slot& slot) {
    if (Status begun = slot.transfer(); !begun) {
      return begun;
    }
    if (dice.one_in(3)) {
      slot.cancel();
      return slot.transfer();  // which what was cancelled must not disturb
    }
    if (dice.one_in(10)) {
      slot.destroy_local();
    }
    return dice.one_in(10) ? slot.withdraw_remote() : Status();
  }

  void end_in_some_way() {
    const bool gently = dice_.one_in(2);
    const Deadline deadline = gently ? after(std::chrono::minutes(5)) : after(dice_.moment());
    Node* const node = dice_.pick<Node*>({nullptr, &client_, &server_});
    // A server that drains refuses what is still on its way to it.
    stage_ = gently && node != &server_ ? Stage::draining : Stage::breaking;
    if (node == nullptr) {
      own_session_.close(deadline);
      shared_session_.close(deadline);
    } else {
      const Status drained = node->shutdown(deadline);
      require(drained || Clock::now() >= deadline, "a shutdown gave up before its deadline");
    }
  }

  std::array<Inbox, player_count> inboxes_;
  Node server_;
  Node client_;
  Dice dice_;
  Session own_session_;
  Session shared_session_;
  std::latch listening_{1};
  std::latch connected_{player_count + 1};
  std::latch due_{player_count};
  std::latch finished_{player_count};
  std::atomic<Stage> stage_ = Stage::running;
  std::atomic<bool> stopped_ = false;
};

}  // namespace

void play_round(std::uint64_t seed) {
  Dice dice(seed);
  const Config config = draw_config(dice, seed);
  Round(config, dice).play();
}

}  // namespace railyard::soak
