// Whole nodes on the mlx5 model: how many queue pairs they take, and that they give them back.

#include <malloc.h>

#include <filesystem>
#include <future>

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
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
  constexpr int rounds = 1000;
#else
  constexpr int rounds = 30;  // These builds are slow, and ASan finds leaks for itself.
#endif
  Overrides settings = on_mlx5(0, "qp=xrc");
  // So that what is kept for a while has gone before the count.
  settings.insert({{"peer-expiry", "200ms"}, {"connect-timeout", "5s"}});
  End survivor(settings);
  // Several at once, since most of a process's start is waiting.
  constexpr int together = 10;
  const auto start = [](int number) {
    const char* const net = number % 3 == 0 ? "o2ib0(mlx5_1;qp=rc)" : "o2ib0(mlx5_1;qp=xrc)";
    return std::make_unique<ServerProcess>(std::vector<std::string>{
        "--net", net, "--credit-pool=64", "--send-credits=64", "--max-operations=64"});
  };
  const auto round = [&](int first) {
    std::array<std::future<std::unique_ptr<ServerProcess>>, together> starting;
    for (int number = first; auto& one : starting) {
      one = std::async(std::launch::async, start, number++);
    }
    std::vector<Session> sessions;
    for (int number = first; number < first + together; ++number) {
      const auto peer = starting.at(static_cast<std::size_t>(number - first)).get();
      sessions.push_back(must(survivor.worker.connect(peer->address())));
      sessions.push_back(must(survivor.worker.connect(peer->address())));
      // Killed in the middle of connecting, or once it has answered.
      if (number % 4 == 0) {
        poll_until({&survivor}, [polls = 0, number]() mutable { return ++polls > number % 200; });
      } else {
        must(sessions.back().call_and_wait(2, {}, after(patience)));
        std::ignore = sessions.back().send(inbox, pattern(1000, 1));
      }
    }
    poll_until({&survivor}, [&] {
      return std::ranges::none_of(sessions,
                                  [](const Session& one) { return one.status().has_value(); });
    });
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
  for (int number = 0; number < 20; number += together) {
    round(number);
  }
  settle();
  const auto descriptors_before = descriptors();
  const std::size_t heap_before = ::mallinfo2().uordblks;
  for (int number = 0; number < rounds; number += together) {
    round(number);
  }
  settle();
  // Tables keep their buckets. This is less than one list node a round.
  const auto heap_kept = [&] { return ::mallinfo2().uordblks >= heap_before + 30 * kib; };
  EXPECT_NO_THROW(
      poll_until({&survivor}, [&] { return descriptors() <= descriptors_before && !heap_kept(); }))
      << descriptors_before << " descriptors and " << heap_before << " bytes became "
      << descriptors() << " and " << ::mallinfo2().uordblks;
}

}  // namespace
}  // namespace railyard::test
