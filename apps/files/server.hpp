#pragma once

#include <memory>
#include <unordered_map>

#include <railyard/worker.hpp>

#include "base/immovable.hpp"
#include "files/exports.hpp"
#include "files/helper.hpp"

namespace railyard::files {

/// Serves the exports on one worker, which only passes requests on to a helper thread. Make it on
/// a thread that is not pinned, and keep it until the node has shut down.
class Server : Immovable {
 public:
  explicit Server(const Exports& exports) : exports_(exports) {}

  /// It takes the worker's session handler.
  void install(const Worker& worker);

 private:
  class Client;

  void on_request(HandlerId handler, const Message& request, Responder responder);
  void forget(const Session& session);

  const Exports& exports_;
  std::unordered_map<const SessionCore*, std::shared_ptr<Client>> clients_;
  Helper helper_;
};

}  // namespace railyard::files
