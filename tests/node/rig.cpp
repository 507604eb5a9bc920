#include "node/rig.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/net_spec.hpp"
#include "support/ethernet.hpp"

namespace railyard::test {

std::vector<Nets> all_nets() {
  const std::string client = variable("RAILYARD_TEST_CLIENT_NET");
  const std::string server = variable("RAILYARD_TEST_SERVER_NET");
  if (!client.empty() && !server.empty()) {
    const std::string driver(must(parse_net_spec(client)).front().net.driver());
    return {{driver, client, server, driver}};
  }
  return {{"shm", "shm", "shm", "shm"},
          {"shm_copying", "shm(;attach=off)", "shm(;attach=off)", "shm"},
          {"tcp", "tcp0(lo)", "tcp0(lo)", "tcp"},
          {"two_tcp", "tcp0(lo),tcp1(lo)", "tcp0(lo),tcp1(lo)", "tcp"}};
}

std::vector<Nets> one_of_each_driver() {
  std::vector<Nets> nets = all_nets();
  nets.erase(std::ranges::unique(nets, {}, &Nets::driver).begin(), nets.end());
  return nets;
}

Config config_with(const Overrides& overrides) {
  must(probe_rigs_ports());
  Config config;
  must(config.set("key", "a key for the tests alone"));
  must(config.set("log-level", "error"));
  // A starved machine must not pass for a dead peer, unless a test asks for that.
  must(config.set("peer-timeout", "5m"));
  must(config.set("connect-timeout", "1m"));
  must(config.set("fence-timeout", "1m"));
  for (const auto& [name, value] : overrides) {
    must(config.set(name, value));
  }
  return config;
}

Data pattern(std::size_t size, std::uint64_t seed) {
  Data data(size + sizeof seed);
  std::byte* const bytes = data.data();
  std::uint64_t word = (seed + 1) * 0x9e3779b97f4a7c15U;
  for (std::size_t offset = 0; offset < size; offset += sizeof word) {
    word = word * 6364136223846793005U + 1;
    std::memcpy(bytes + offset, &word, sizeof word);
  }
  data.resize(size);
  return data;
}

bool same(Bytes first, Bytes second) { return as_text(first) == as_text(second); }

End::End(const Overrides& overrides)
    : node(must(Node::start(config_with(overrides)))), worker(must(node.attach(Pinning::leave))) {
  worker.on_message(inbox, [this](const Message& message) {
    received.emplace_back(message.payload().begin(), message.payload().end());
  });
  worker.on_call(echo, [](const Message& request, Responder responder) {
    must(responder.reply(request.payload()));
  });
  worker.on_session([this](const Session& session, SessionEvent event) {
    events.push_back(event);
    latest = event == SessionEvent::up ? session : latest;
  });
}

bool End::saw(SessionEvent event) const { return std::ranges::count(events, event) != 0; }

void poll_until(const std::vector<const End*>& ends, const std::function<bool()>& condition) {
  for (const Deadline limit = after(patience); !condition();) {
    std::size_t work = 0;
    for (const End* const end : ends) {
      work += end->worker.poll();
    }
    if (work == 0) {
      std::this_thread::yield();
    }
    if (Clock::now() > limit) {
      throw std::runtime_error("the condition never came true");
    }
  }
}

Completion Ending::callback() {
  return [this](const Status& result) {
    EXPECT_FALSE(status.has_value()) << "it ended twice";
    status = result;
  };
}

ReplyHandler Ending::reply_handler() {
  return [this](const Result<Message>& result) {
    callback()(result ? Status() : Status(result.error()));
    if (result) {
      reply.assign(result->payload().begin(), result->payload().end());
    }
  };
}

void Pair::start(Overrides client_settings, Overrides server_settings) {
  client_settings.try_emplace("net", GetParam().client);
  server_settings.try_emplace("net", GetParam().server);
  server.emplace(server_settings);
  client.emplace(client_settings);
}

void Pair::start_and_connect(const Overrides& both) {
  start(both, both);
  connect();
}

void Pair::connect(const ConnectOptions& options) {
  session = must(client->worker.connect(server->node.address(), options));
  must(session.flush_and_wait(after(patience)));
  ASSERT_EQ(session.info().driver, GetParam().driver);
}

Status Pair::wait(const Ending& ending) {
  until([&] { return ending.status.has_value(); });
  return *ending.status;
}

void Pair::TearDown() {
  for (std::optional<End>* const end : {&client, &server}) {
    if (end->has_value()) {
      // Callbacks may point at the test's variables, which have gone.
      (*end)->worker.on_session({});
      std::ignore = (*end)->node.shutdown(Clock::now());
    }
  }
}

}  // namespace railyard::test
