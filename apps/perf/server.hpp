#pragma once

#include <atomic>
#include <memory>

#include <railyard/node.hpp>

#include "base/codec.hpp"
#include "base/immovable.hpp"
#include "perf/side.hpp"

namespace railyard::perf {

/// Answers railyard-perf on any number of a node's workers, and measures other nodes for it. It
/// must live until the node has shut down. A client's buffers exist from its first request until
/// its session is down.
class Server : Immovable {
 public:
  explicit Server(Node& node) : node_(node) {}

  /// It takes the user data of its clients' sessions.
  void install(const Worker& worker);

 private:
  Result<Buffer> prepare(const Message& request, unsigned worker);
  void measure_for(const Message& controller, Responder responder, unsigned worker);
  /// Makes a side the session's user data, within the budget.
  Result<Side*> make_side(const Session& session, const Plan& plan, Role role,
                          const Location& memory, unsigned worker);

  Node& node_;
  /// Shared with the sessions, which the node may release later than this server.
  std::shared_ptr<std::atomic<std::size_t>> bytes_in_use_ =
      std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace railyard::perf
