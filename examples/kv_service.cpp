// A key-value service with a shard on each lcore, and a client whose application threads submit
// over the rings of a launched worker. Both are in this process.
//
// kv_service [EAL arguments --] [node options]

#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include <railyard/railyard.hpp>

namespace {

constexpr railyard::HandlerId store = 1;  // "KEY=VALUE"
constexpr railyard::HandlerId fetch = 2;  // "KEY"
constexpr std::uint32_t not_found = 404;

constexpr int application_threads = 4;
constexpr int keys_per_thread = 100;

template <class T>
T check(railyard::Result<T> result) {
  if (!result) {
    std::cerr << "kv_service: " << result.error().message() << '\n';
    std::quick_exit(1);
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

using Shard = std::unordered_map<std::string, std::string>;

/// A shard needs no lock, since only its own worker runs these handlers.
void serve(const railyard::Worker& worker, Shard& shard) {
  worker.on_message(store, [&shard](const railyard::Message& message) {
    const std::string_view text = message.text();
    const std::size_t equals = text.find('=');
    shard[std::string(text.substr(0, equals))] = text.substr(equals + 1);
  });
  worker.on_call(fetch, [&shard](const railyard::Message& key, railyard::Responder responder) {
    const auto found = shard.find(std::string(key.text()));
    // An answer fails only if its client has gone.
    if (found == shard.end()) {
      std::ignore = responder.fail(not_found, "no such key");
    } else {
      std::ignore = responder.reply(railyard::as_bytes(found->second));
    }
  });
}

/// Any thread may use it.
class Client {
 public:
  Client(railyard::Node& node, const std::string& address) {
    check(node.launch());
    const unsigned shard_count = check(node.discover(address)).workers;
    for (unsigned shard = 0; shard < shard_count; ++shard) {
      sessions_.push_back(check(node.worker(0).connect(address, {.worker = shard})));
    }
  }

  railyard::Status set(const std::string& key, const std::string& value) const {
    return session_for(key).send_and_wait(store, railyard::as_bytes(key + '=' + value));
  }

  railyard::Result<railyard::Payload> get(const std::string& key) const {
    return session_for(key).call_and_wait(fetch, railyard::as_bytes(key));
  }

 private:
  [[nodiscard]] const railyard::Session& session_for(const std::string& key) const {
    return sessions_[std::hash<std::string>()(key) % sessions_.size()];
  }

  std::vector<railyard::Session> sessions_;
};

void use(const Client& client, int thread) {
  for (int index = 0; index < keys_per_thread; ++index) {
    const std::string key = std::to_string(thread) + '/' + std::to_string(index);
    const auto absent = client.get(key);
    const bool was_absent = !absent && absent.error().application_code() == not_found;
    check(client.set(key, "value of " + key));
    if (!was_absent || check(client.get(key)).text() != "value of " + key) {
      check<void>(railyard::Error(railyard::Errc::application, "wrong answer for " + key));
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  railyard::Config config = check(railyard::Config::from_arguments(argc, argv));
  check(config.complete());
  if (!config.is_set("eal") && !config.is_set("workers")) {
    check(config.set("workers", "2"));
  }
  auto server = check(railyard::Node::start(config));
  std::vector<Shard> shards(server.worker_count());
  check(server.launch(
      [&](const railyard::Worker& worker) { serve(worker, shards[worker.index()]); }));

  for (const char* const servers_own : {"eal", "workers", "name", "listen"}) {
    config.unset(servers_own);
  }
  auto node = check(railyard::Node::start(config));
  const Client client(node, server.address());
  {
    std::vector<std::jthread> threads(application_threads);
    for (int number = 0; std::jthread & thread : threads) {
      thread = std::jthread(use, std::cref(client), number++);
    }
  }

  check(server.shutdown(railyard::after(std::chrono::seconds(10))));
  for (const Shard& shard : shards) {
    std::cout << "a shard has " << shard.size() << " keys\n";
  }
}
