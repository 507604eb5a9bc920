#pragma once

#include <memory>
#include <unordered_map>

#include <railyard/worker.hpp>

#include "base/immovable.hpp"
#include "files/exports.hpp"
#include "files/io_thread.hpp"

namespace railyard::files {

/// Serves the exports on one worker, which only passes requests on: each session's go to a thread
/// of its own, so that one slow disk holds up nobody else. Keep it until the node has shut down.
class Server : Immovable {
 public:
  explicit Server(const Exports& exports) : exports_(exports) {}

  /// It takes the worker's session handler.
  void install(const Worker& worker);

 private:
  struct Client;
  /// Counts as one of something for as long as it exists.
  using Ticket = std::shared_ptr<const bool>;

  Client* client_of(const Session& session);
  void on_request(HandlerId handler, const Message& request, Responder responder);
  void forget(const Session& session);

  const Exports& exports_;
  Ticket client_ticket_ = std::make_shared<const bool>();
  std::unordered_map<Session, std::shared_ptr<Client>> clients_;
  IoThread reaper_;  ///< waits for the threads of clients that have gone
};

}  // namespace railyard::files
