// A program of its own, because it replaces the allocator.

#include <cstdlib>

#include "node/rig.hpp"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

#if defined(__SANITIZE_ADDRESS__)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*,
                                                                  std::size_t),
                                                         void (*)(const volatile void*));
const int hooked = __sanitizer_install_malloc_and_free_hooks(
    [](const volatile void*, std::size_t) { ++allocations; }, [](const volatile void*) {});
#else
// NOLINTBEGIN(readability-identifier-naming): the C library's names
extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t nmemb, std::size_t size);
void* __libc_realloc(void* ptr, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) {
  ++allocations;
  return __libc_malloc(size);
}
void* calloc(std::size_t nmemb, std::size_t size) {
  ++allocations;
  return __libc_calloc(nmemb, size);
}
void* realloc(void* ptr, std::size_t size) {
  ++allocations;
  return __libc_realloc(ptr, size);
}
void* aligned_alloc(std::size_t alignment, std::size_t size) {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}
// NOLINTEND(readability-identifier-naming)
#endif

namespace railyard::test {
namespace {

class SteadyState : public Pair {
 protected:
  /// Every kind of operation, with more small messages than there are credits.
  void round(const Region& local, const std::array<Key, 2>& keys) {
    const auto count = [this](const auto& result) { succeeded += result ? 1U : 0U; };
    const std::size_t goal = succeeded + 3 * 6 + 2 + 100;
    const std::array<OutgoingMessage, 32> burst{};
    for (int message = 0; message < 600; ++message) {
      must(session.send(0, local.bytes().first(8)));
    }
    must(session.send_burst(burst));
    for (Tag tag = 0; tag < 100; ++tag) {
      must(server->worker.receive(
          {tag}, landing, [count](const Status& status, const Envelope&) { count(status); }));
      must(session.send_tagged(tag, local.bytes().first(8)));
    }
    for (const std::size_t size : {8UL, 100 * kib, 2 * mib}) {
      must(session.send(0, local.bytes().first(size), {count, after(patience)}));
      must(session.call(echo, local.bytes().first(size), count, {after(patience)}));
      for (const Key& key : keys) {
        must(session.put({&local, 0, &key, 0, size}, {count, no_deadline, Notification{0, {}}}));
        must(session.get({&local, 2 * mib, &key, 0, size}, {count}));
      }
    }
    must(session.atomic({AtomicOp::add, keys.data(), 0, 1}, count));
    must(session.flush({count}));
    for (const Deadline limit = after(patience); succeeded < goal && Clock::now() < limit;) {
      client->worker.poll();
      server->worker.poll();
    }
    ASSERT_EQ(succeeded, goal);
  }

  std::size_t succeeded = 0;
  std::array<std::byte, 8> landing{};
};

TEST_P(SteadyState, AllocatesNothing) {
  const std::size_t at_first = allocations;
  start_and_connect();
  ASSERT_GT(allocations, at_first) << "allocations are not being counted";
  server->worker.on_message(0, [](const Message& message) { must(message.retain()); });
  Data memory(2 * mib);
  const Region local = must(client->node.allocate(4 * mib));
  const Region heap = must(server->node.register_memory(memory));
  const Region shared = must(server->node.allocate(2 * mib));

  // Caches fill until they cover the deepest moment so far; an allocation on the way of any
  // message would show in every round.
  int clean_rounds = 0;
  for (int attempt = 0; attempt < 100 && clean_rounds < 10; ++attempt) {
    const std::size_t before = allocations;
    round(local, {heap.key(), shared.key()});
    clean_rounds = allocations == before ? clean_rounds + 1 : 0;
  }
  EXPECT_EQ(clean_rounds, 10);
}

TEST_P(SteadyState, NeitherDoesAQueueATimerOrADetachedWorker) {
  start_and_connect();
  const CompletionQueue queue = must(CompletionQueue::create());
  server->worker.on_message(0, queue.handler(0));
  must(server->worker.detach());
  std::array<CompletionQueue::Entry, 8> entries;
  int clean_rounds = 0;
  for (int attempt = 0; attempt < 100 && clean_rounds < 10; ++attempt) {
    const std::size_t before = allocations;
    must(session.send(0, as_bytes("message"), {must(queue.reserve(0))}));
    must(session.call(echo, as_bytes("call"), must(queue.reserve(0))));
    must(client->worker.start_timer(Clock::now(), must(queue.reserve(0))));
    std::size_t taken = 0;
    for (const Deadline limit = after(patience); taken < 4 && Clock::now() < limit;) {
      client->worker.poll();
      server->worker.poll();
      taken += queue.take(entries);
    }
    ASSERT_EQ(taken, 4);
    clean_rounds = allocations == before ? clean_rounds + 1 : 0;
  }
  EXPECT_EQ(clean_rounds, 10);
}

INSTANTIATE_TEST_SUITE_P(On, SteadyState, testing::ValuesIn(all_nets()), name_of);

}  // namespace
}  // namespace railyard::test
