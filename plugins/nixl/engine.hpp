#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <railyard/node.hpp>

#include "transfer.hpp"

namespace railyard::nixl_plugin {

/// NIXL's options for a back end. Each is one of Railyard's settings, and an empty one is not set.
using Parameters = std::map<std::string, std::string>;
/// Each has its sender's name, and its text.
using Notifications = std::vector<std::pair<std::string, std::string>>;

/// The parameters, then the environment and its file, and last the defaults that NIXL needs.
Result<Config> configure(const Parameters& parameters);

/// The error's message, with the remedy in terms of variables, since an agent has no flags.
std::string explain(const Error& error);

/// All that the back end does for one NIXL agent, in none of NIXL's types. Any thread may use it.
/// Its workers have unpinned threads of their own, so a target need never call NIXL.
class Engine {
 public:
  static Result<std::unique_ptr<Engine>> start(std::string name, const Parameters& parameters);

  Node& node() { return node_; }
  MemoryTable& memory() { return memory_; }
  /// Registers host or device memory. If it is read-only, peers can only read it.
  Result<MemoryId> register_memory(MutableBytes bytes);

  /// What another agent gives to `add_peer`. It holds for this run alone.
  [[nodiscard]] std::string contact() const;
  /// Starts to connect, and replaces any peer of that name.
  Status add_peer(const std::string& name, std::string_view contact);
  /// Transfers and notifications that are under way go on.
  void remove_peer(const std::string& name);
  /// The agent's own name is a peer too.
  Result<std::shared_ptr<Peer>> peer(const std::string& name);

  Result<std::unique_ptr<Transfer>> prepare(Direction direction, const std::string& peer_name,
                                            std::span<const Descriptor> local,
                                            std::span<const Descriptor> remote);
  Status notify(const std::string& peer_name, std::string_view text);
  Notifications take_notifications();

 private:
  Engine(std::string name, Node node) : name_(std::move(name)), node_(std::move(node)) {}

  void serve(const Worker& worker);
  Result<std::shared_ptr<Peer>> make_peer(const std::string& name, std::string_view contact);

  const std::string name_;
  // The workers use these until the node has stopped.
  std::mutex inbox_mutex_;
  Notifications inbox_;

  Node node_;
  MemoryTable memory_;
  std::mutex peers_mutex_;
  std::map<std::string, std::shared_ptr<Peer>> peers_;
  unsigned peers_made_ = 0;
};

}  // namespace railyard::nixl_plugin
