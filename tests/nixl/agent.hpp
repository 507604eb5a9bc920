#pragma once

#include <chrono>
#include <future>
#include <numeric>
#include <thread>

#include "engine.hpp"
#include "support/expect.hpp"

namespace railyard::test {

using nixl_plugin::Descriptor;
using nixl_plugin::Direction;
using nixl_plugin::Engine;
using nixl_plugin::MemoryId;
using nixl_plugin::Notifications;
using nixl_plugin::Parameters;
using nixl_plugin::Transfer;

inline constexpr auto patience = std::chrono::seconds(60);

/// Waits for a condition. If that never comes, the test ends.
template <class Condition>
void until(const Condition& condition) {
  for (const Deadline deadline = after(patience); !condition();) {
    if (Clock::now() > deadline) {
      throw std::runtime_error("a condition did not come");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

inline Status ending_of(Transfer& transfer) {
  until([&] { return !transfer.check().try_again(); });
  return transfer.status();
}

inline Status run(Transfer& transfer, std::optional<std::string_view> notification = {}) {
  const Status posted = transfer.post(notification);
  return posted ? ending_of(transfer) : posted;
}

/// Bytes whose period is no power of two, so that a misplaced block shows.
inline std::string text_of(std::size_t size, char first) {
  std::string text(251, 0);
  std::iota(text.begin(), text.end(), first);
  while (text.size() < size) {
    text += text;
  }
  text.resize(size);
  return text;
}

inline MutableBytes bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

inline Descriptor part_of(const Descriptor& whole, std::size_t offset, std::size_t size) {
  return {whole.address + offset, size, whole.memory};
}

/// An engine on loopback, with the steps that NIXL takes for its agent.
struct Agent {
  explicit Agent(std::string agent_name, Parameters parameters = {}) : name(std::move(agent_name)) {
    parameters.insert({{"listen", "127.0.0.1:0"}, {"peer-timeout", "2m"}});
    if (!parameters.contains("key-file")) {
      parameters.emplace("key", "the key of these tests");
    }
    engine = must(Engine::start(name, parameters));
  }

  void meet(const Agent& other) const {
    must(engine->add_peer(other.name, other.engine->contact()));
  }

  Descriptor lend(MutableBytes bytes) const {
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(),
            must(engine->register_memory(bytes))};
  }

  /// What `owner` has lent, as the remote side of a transfer.
  Descriptor load(const Agent& owner, Descriptor lent) const {
    lent.memory = must(engine->memory().load(must(owner.engine->memory().describe(lent.memory))));
    return lent;
  }

  std::unique_ptr<Transfer> prepare(Direction direction, const Agent& peer,
                                    const std::vector<Descriptor>& local,
                                    const std::vector<Descriptor>& remote) const {
    return must(engine->prepare(direction, peer.name, local, remote));
  }

  /// Waits for at least this many.
  Notifications notifications(std::size_t count) const {
    Notifications all;
    until([&] {
      std::ranges::move(engine->take_notifications(), std::back_inserter(all));
      return all.size() >= count;
    });
    return all;
  }

  std::uint64_t bytes_sent(unsigned worker = 0) const {
    return must(engine->node().status()).workers.at(worker).tx_bytes;
  }

  std::string name;
  std::unique_ptr<Engine> engine;
};

/// While it lasts, the agent's worker does nothing, so a transfer to it over TCP stays in flight.
class Stall {
 public:
  explicit Stall(const Agent& agent) {
    std::promise<void> stalled;
    const auto began = stalled.get_future();
    must(agent.engine->node().worker(0).post(
        [stalled = std::move(stalled), ended = end_.get_future()]() mutable {
          stalled.set_value();
          ended.wait();
        }));
    began.wait();
  }

 private:
  std::promise<void> end_;  ///< its destructor ends the wait
};

}  // namespace railyard::test
