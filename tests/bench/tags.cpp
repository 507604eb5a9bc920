// For tools/compare: the work of ucx.cpp, with tagged messages. Each side first makes a crowd of so
// many receives and unexpected messages, which never match; the traffic then has ever new tags.
// As railyard-perf does, a sender polls now and then, and a ping-pong answers from its callback.
//
//   tags lat|stream NET CROWD SECONDS BYTES...

#include <railyard/railyard.hpp>

#include "bench/process_pair.hpp"
#include "support/must.hpp"

namespace railyard::bench {
namespace {

using test::must;

constexpr std::size_t most_in_flight = 32;
constexpr std::uint64_t sends_between_polls = 32;
constexpr Tag crowd_of_receives = Tag{1} << 62U;
constexpr Tag crowd_of_messages = Tag{1} << 63U;

Node start(const char* net) {
  Config config;
  must(config.set("net", net));
  must(config.set("no-auth", "true"));
  return must(Node::start(config));
}

/// A worker with a session to the other process. It lasts as long as the process.
class Connection {
 public:
  Connection(ProcessPair& pair, const char* net, std::size_t longest)
      : outgoing_(map_memory(longest, MAP_PRIVATE)),
        incoming_(map_memory(longest, MAP_PRIVATE)),
        node_(start(net)),
        worker_(must(node_.attach(Pinning::leave))) {
    worker_.on_session([this](const Session& session, SessionEvent /*event*/) {
      must(session.status());
      session_ = session;
    });
    pair.while_waiting([this] { worker_.poll(); });
    const std::vector<std::byte> address = pair.exchange(as_bytes(node_.address()));
    if (pair.is_client()) {
      session_ = must(worker_.connect(as_text(address)));
    }
    while (!session_) {
      worker_.poll();
    }
  }

  void add_crowd(std::size_t crowd) {
    tag_step_ = crowd != 0 ? 1 : 0;
    for (Tag index = 0; index < crowd; ++index) {
      must(worker_.receive({crowd_of_receives + index}, {}, [](const Status&, const Envelope&) {}));
      retry([&] { return session_.send_tagged(crowd_of_messages + index, {}); });
    }
    must(session_.flush_and_wait());
  }

  /// Only while nothing is in flight, and up to the constructor's `longest`.
  void set_size(std::size_t size) {
    outgoing_ = {outgoing_.data(), size};
    incoming_ = {incoming_.data(), size};
  }

  void send() {
    const Tag tag = send_tag_ += tag_step_;
    if (outgoing_.size() <= small_message_size) {
      retry([&] { return session_.send_tagged(tag, outgoing_); });
      return;
    }
    while (sends_pending_ >= most_in_flight) {
      worker_.poll();
    }
    const auto on_sent = [this](const Status& status) {
      must(status);
      --sends_pending_;
    };
    retry([&] { return session_.send_tagged({tag, outgoing_}, {on_sent}); });
    ++sends_pending_;
  }

  void poll() const { worker_.poll(); }

  /// Returns when `count` more messages have been read, and the first `answers` of them answered.
  void receive(std::uint64_t count, std::uint64_t answers = 0) {
    answers_left_ = answers;
    for (expected_ += count; posted_ < std::min(expected_, received_ + most_in_flight);) {
      post();
    }
    while (received_ < expected_) {
      worker_.poll();
    }
  }

 private:
  template <class Attempt>
  void retry(const Attempt& attempt) {
    for (;; worker_.poll()) {
      if (const auto result = attempt(); result) [[likely]] {
        return;
      } else if (result.failed()) {
        throw std::runtime_error(result.error().message());
      }
    }
  }

  void post() {
    ++posted_;
    must(worker_.receive({receive_tag_ += tag_step_}, incoming_,
                         [this](const Status& status, const Envelope& /*envelope*/) {
                           received_ += status ? 1U : 0U;
                           read_every_line(incoming_);
                           if (answers_left_ != 0) {
                             --answers_left_;
                             send();
                           }
                           if (posted_ < expected_) {
                             post();
                           }
                         }));
  }

  MutableBytes outgoing_;
  MutableBytes incoming_;
  Node node_;
  Worker worker_;
  Session session_;
  Tag send_tag_ = 1;
  Tag receive_tag_ = 1;
  Tag tag_step_ = 0;
  std::size_t sends_pending_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t expected_ = 0;
  std::uint64_t answers_left_ = 0;
};

void stream(Connection& connection, bool is_client, std::uint64_t count) {
  if (!is_client) {
    connection.receive(count);
    return;
  }
  for (; count > 0; --count) {
    connection.send();
    if (count % sends_between_polls == 0) {
      connection.poll();
    }
  }
}

void ping_pong(Connection& connection, bool is_client, std::uint64_t count) {
  if (is_client) {
    connection.send();
  }
  connection.receive(count, is_client ? count - 1 : count);
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  const std::string_view test = argc > 5 ? argv[1] : "";
  std::vector<std::size_t> sizes;
  for (int index = 5; index < argc; ++index) {
    sizes.push_back(std::stoul(argv[index]));
  }
  if ((test != "lat" && test != "stream") || std::ranges::min(sizes) == 0) {
    throw std::runtime_error("usage: tags lat|stream NET CROWD SECONDS BYTES...");
  }
  const bool streams = test == "stream";
  ProcessPair pair;
  Connection connection(pair, argv[2], std::ranges::max(sizes));
  connection.add_crowd(std::stoul(argv[3]));
  for (const std::size_t size : sizes) {
    connection.set_size(size);
    pair.report_best({{"tag", std::bind_front(streams ? stream : ping_pong, std::ref(connection),
                                              pair.is_client())}},
                     std::stod(argv[4]), streams ? 1 : 2);
  }
  pair.exit();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
