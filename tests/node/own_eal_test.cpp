// Inside an application that has started EAL itself, and runs its own code on its lcores.

#include <filesystem>
#include <fstream>
#include <future>

#include <rte_eal.h>
#include <rte_launch.h>
#include <rte_lcore.h>
#include <rte_malloc.h>

#include "lcore/cpu_set.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

/// Both lcores are on the first allowed CPU, which leaves the others to the library.
class OwnEal : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    allowed = CpuSet::of_this_thread();
    taken = CpuSet::only(allowed.list().front());
    std::vector<std::string> words = {
        "application", "--no-huge",      "--no-pci",
        "--no-shconf", "--no-telemetry", "-m",
        "256",         "--lcores",       "(0,1)@" + taken.to_string()};
    std::vector<char*> pointers;
    std::ranges::transform(words, std::back_inserter(pointers),
                           [](std::string& word) { return word.data(); });
    ASSERT_GT(rte_eal_init(static_cast<int>(pointers.size()), pointers.data()), 0);
  }
  static void TearDownTestSuite() { EXPECT_EQ(rte_eal_cleanup(), 0); }

  /// Runs `body` on the application's second lcore.
  static std::future<void> on_second_lcore(std::function<void()> body) {
    auto task = std::make_unique<std::packaged_task<void()>>(std::move(body));
    auto done = task->get_future();
    const auto run = [](void* pointer) {
      const std::unique_ptr<std::packaged_task<void()>> own(
          static_cast<std::packaged_task<void()>*>(pointer));
      (*own)();
      return 0;
    };
    EXPECT_EQ(rte_eal_remote_launch(run, task.release(), 1), 0);
    return done;
  }

  void TearDown() override { rte_eal_mp_wait_lcore(); }

  static inline CpuSet allowed;
  static inline CpuSet taken;
};

void answer_echo(const Worker& worker) {
  worker.on_call(echo, [](const Message& request, Responder responder) {
    must(responder.reply(request.payload()));
  });
}

TEST_F(OwnEal, LaunchedWorkersAndTheSlowPathKeepOffItsLcores) {
  if (allowed == taken) {
    GTEST_SKIP() << "there is only one CPU";
  }
  Node node = must(Node::start(config_with({{"workers", "2"}})));
  must(node.launch(answer_echo));
  const Session session = must(node.worker(0).connect(node.address(), {.worker = 1}));
  EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("hi"))).text(), "hi");

  std::vector<std::string> names;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (cpu_set_t set{};
        name.starts_with("railyard-") &&
        ::sched_getaffinity(std::stoi(task.path().filename()), sizeof set, &set) == 0) {
      names.push_back(name);
      EXPECT_EQ(CpuSet(set).without(taken), CpuSet(set)) << name;
    }
  }
  EXPECT_THAT(names, testing::IsSupersetOf({"railyard-slow", "railyard-w0", "railyard-w1"}));
  on_second_lcore([] { EXPECT_EQ(rte_lcore_id(), 1); }).get();  // It is still free.
}

TEST_F(OwnEal, ItsLcoresPollWorkersWithoutBeingMovedAndSendFromItsOwnMemory) {
  Node server = must(Node::start(config_with({})));
  const Region target = must(server.allocate(mib));
  std::atomic<bool> stop = false;
  auto served = on_second_lcore([&] {
    const Worker worker = must(server.attach());
    EXPECT_EQ(CpuSet::of_this_thread(), taken);
    for (const Deadline limit = after(patience); !stop && Clock::now() < limit;) {
      worker.poll_or_sleep(after(1ms));
    }
    std::ignore = server.shutdown(Clock::now());
  });

  const std::unique_ptr<void, void (*)(void*)> memory(rte_malloc(nullptr, mib, 0), rte_free);
  const MutableBytes bytes(static_cast<std::byte*>(memory.get()), mib);
  std::ranges::copy(pattern(mib, 1), bytes.begin());
  Node client = must(Node::start(config_with({})));
  const Session session = must(must(client.attach()).connect(server.address()));
  const Region source = must(client.register_memory(bytes));
  const Key key = target.key();
  EXPECT_THAT(session.put_and_wait({&source, 0, &key, 0, mib}), Succeeds());
  stop = true;
  served.get();
  EXPECT_TRUE(same(target.bytes(), bytes));
  EXPECT_EQ(CpuSet::of_this_thread(), taken);
  EXPECT_EQ(rte_lcore_id(), 0);
}

TEST_F(OwnEal, WithEalArgumentsThereIsAWorkerForEachOfItsLcores) {
  Node node = must(Node::start(config_with({{"eal", "-l 0-1"}})));
  ASSERT_EQ(node.worker_count(), 2);
  const Worker main = must(node.attach());
  unsigned launched_on = LCORE_ID_ANY;
  must(node.launch([&](const Worker& worker) {
    launched_on = rte_lcore_id();
    answer_echo(worker);
  }));
  EXPECT_EQ(launched_on, 1);
  const Session session = must(main.connect(node.address(), {.worker = 1}));
  EXPECT_EQ(must(session.call_and_wait(echo, as_bytes("hi"))).text(), "hi");
  must(node.shutdown(after(patience)));
  on_second_lcore([] { EXPECT_EQ(rte_lcore_id(), 1); }).get();  // It has been handed back.
}

}  // namespace
}  // namespace railyard::test
