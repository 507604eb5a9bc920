// Whole nodes on the mlx5 model: how many queue pairs they take, and that they give them back.

#include <malloc.h>

#include <filesystem>

#include "node/rig.hpp"
#include "node/server_process.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

Overrides on_mlx5(int device, std::string_view settings, unsigned workers = 1) {
  return {{"net", fmt::format("o2ib0(mlx5_{};{})", device, settings)},
          {"workers", std::to_string(workers)},
          {"credit-pool", "64"},
          {"send-credits", "64"}};
}

/// Each of one node's eight workers calls each of the other's. The sessions stay open meanwhile.
void all_to_all(std::string_view settings, const std::function<void()>& check) {
  constexpr unsigned workers = 8;
  Node server = must(Node::start(config_with(on_mlx5(1, settings, workers))));
  Node client = must(Node::start(config_with(on_mlx5(0, settings, workers))));
  must(server.launch([](const Worker& worker) {
    worker.on_call(echo, [index = worker.index()](const Message&, Responder responder) {
      std::ignore = responder.reply(as_bytes(std::to_string(index)));
    });
  }));
  must(client.launch([](const Worker&) {}));
  std::vector<Session> sessions;
  sessions.reserve(std::size_t{workers} * workers);
  for (unsigned index = 0; index < workers * workers; ++index) {
    sessions.push_back(must(
        client.worker(index / workers).connect(server.address(), {.worker = index % workers})));
  }
  for (unsigned index = 0; index < sessions.size(); ++index) {
    const auto reply = must(sessions[index].call_and_wait(echo, {}, after(patience)));
    EXPECT_EQ(reply.text(), std::to_string(index % workers));
  }
  check();
}

void until_counted(const std::string& name, std::uint64_t count) {
  poll_until({},
             [&] { return counter("mlx5_0", name) == count && counter("mlx5_1", name) == count; });
}

TEST(EightWorkers, TakeEightInitiatorsByXrcWhichIsChosenByItself) {
  all_to_all("qp=auto", [] {
    until_counted("xrc_send_qps", 8);
    until_counted("xrc_recv_qps", 8);
    until_counted("rc_qps", 0);
  });
}

TEST(EightWorkers, TakeSixtyFourQueuePairsByRc) {
  all_to_all("qp=rc", [] {
    until_counted("rc_qps", 64);
    until_counted("xrc_send_qps", 0);
  });
}

TEST(Kills, LeaveNothingBehind) {
#ifdef __SANITIZE_ADDRESS__
  constexpr int rounds = 30;  // It finds leaks for itself.
#else
  constexpr int rounds = 1000;
#endif
  Overrides settings = on_mlx5(0, "qp=xrc");
  // So that what is kept for a while has gone before the count.
  settings.insert({{"peer-expiry", "200ms"}, {"connect-timeout", "5s"}});
  End survivor(settings);
  const auto round = [&](int number) {
    const char* const net = number % 3 == 0 ? "o2ib0(mlx5_1;qp=rc)" : "o2ib0(mlx5_1;qp=xrc)";
    std::optional<ServerProcess> peer(
        std::in_place, std::vector<std::string>{"--net", net, "--credit-pool=64",
                                                "--send-credits=64", "--operations=64"});
    const std::array sessions{must(survivor.worker.connect(peer->address())),
                              must(survivor.worker.connect(peer->address()))};
    // Killed in the middle of connecting, or once it has answered.
    if (number % 4 == 0) {
      poll_until({&survivor}, [polls = 0, number]() mutable { return ++polls > number % 400; });
    } else {
      must(sessions[0].call_and_wait(2, {}, after(patience)));
      std::ignore = sessions[1].send(inbox, pattern(1000, 1));
    }
    peer.reset();
    poll_until({&survivor}, [&] { return !sessions[0].status() && !sessions[1].status(); });
    survivor.events.clear();
  };
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto settle = [&] {
    constexpr std::uint64_t listeners = 2;
    poll_until({&survivor}, [&] {
      return counter("mlx5_0", "qps") == 0 && counter("mlx5_0", "cm_ids") == listeners;
    });
  };
  for (int number = 0; number < 20; ++number) {
    round(number);
  }
  settle();
  const auto descriptors_before = descriptors();
  const std::size_t heap_before = ::mallinfo2().uordblks;
  for (int number = 0; number < rounds; ++number) {
    round(number);
  }
  settle();
  poll_until({&survivor}, [&] { return descriptors() <= descriptors_before; });
  // Less than one small allocation for each round.
  poll_until({&survivor}, [&] { return ::mallinfo2().uordblks < heap_before + 32 * kib; });
}

}  // namespace
}  // namespace railyard::test
