#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <railyard/railyard.hpp>

#include "support/expect.hpp"

namespace railyard::test {

using namespace std::chrono_literals;
using Overrides = std::map<std::string, std::string>;
using Data = std::vector<std::byte>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr auto patience = 60s;
inline constexpr HandlerId inbox = 1;
inline constexpr HandlerId echo = 2;

/// The `--net` of each side.
struct Nets {
  std::string name;
  std::string client;
  std::string server;
  std::string driver;
};

/// Those of this machine, unless RAILYARD_TEST_CLIENT_NET and RAILYARD_TEST_SERVER_NET are set.
std::vector<Nets> all_nets();
/// The first of those for each driver, for what does not depend on how lanes behave.
std::vector<Nets> one_of_each_driver();
inline std::string name_of(const testing::TestParamInfo<Nets>& info) { return info.param.name; }
inline std::ostream& operator<<(std::ostream& out, const Nets& nets) { return out << nets.name; }

Config config_with(const Overrides& overrides);
/// No two seeds, and no two places, look alike.
Data pattern(std::size_t size, std::uint64_t seed);
bool same(Bytes first, Bytes second);

/// A node whose worker the test's thread polls. It keeps what comes to `inbox`, and answers `echo`.
struct End {
  explicit End(const Overrides& overrides);

  [[nodiscard]] NodeStatus::Worker counters() const { return must(node.status()).workers.front(); }
  [[nodiscard]] bool saw(SessionEvent event) const;

  std::vector<Data> received;
  std::vector<SessionEvent> events;
  Session latest;  ///< the last session to come up
  Node node;
  Worker worker;
};

/// Polls until the condition holds; ends the test if it never does.
void poll_until(const std::vector<const End*>& ends, const std::function<bool()>& condition);

/// Records how an operation ended, and that it did so once.
struct Ending {
  Completion callback();
  ReplyHandler reply_handler();
  [[nodiscard]] Outcome outcome() const { return status->error().outcome(); }

  std::optional<Status> status;
  Data reply;
};

/// A server and a client, with a session between them.
class Pair : public testing::TestWithParam<Nets> {
 protected:
  void start(Overrides client_settings = {}, Overrides server_settings = {});
  void start_and_connect(const Overrides& both = {});
  void connect(const ConnectOptions& options = {});

  void until(const std::function<bool()>& condition) {
    poll_until({&*client, &*server}, condition);
  }
  /// While the server is not polled.
  void alone_until(const std::function<bool()>& condition) { poll_until({&*client}, condition); }
  Status wait(const Ending& ending);

  [[nodiscard]] static bool on_rdma() {
    return GetParam().driver == "ib" || GetParam().driver == "efa";
  }
  /// Each side has one DPDK port, and a port serves one node.
  [[nodiscard]] static bool has_room_for_a_third() { return GetParam().driver != "eth"; }
  /// Emulated devices are too slow for more.
  [[nodiscard]] static std::size_t large() { return on_rdma() ? 2 * mib : 12 * mib; }

  void TearDown() override;

  std::optional<End> server;
  std::optional<End> client;
  Session session;
};

}  // namespace railyard::test
