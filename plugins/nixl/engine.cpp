#include "engine.hpp"

namespace railyard::nixl_plugin {
namespace {

// A contact is `INCARNATION@ADDRESS`. A greeting is the same `INCARNATION@`, so that no later agent
// at that address takes the session, and then the dialler's name, which its notifications bear.
std::string prefix_of(const Node& node) { return std::to_string(node.incarnation()) + '@'; }

constexpr std::size_t longest_prefix = 21;
constexpr std::size_t longest_name = 1000;
static_assert(longest_prefix + longest_name <= max_greeting_size);

}  // namespace

Result<Config> configure(const Parameters& parameters) {
  Config config;
  for (const auto& [name, value] : parameters) {
    if (const Status set = value.empty() ? Status() : config.set(name, value); !set) {
      return set.error();
    }
  }
  if (const Status completed = config.complete(); !completed) {
    return completed.error();
  }
  // Without a key, anyone who reaches the port is a peer, so that takes an explicit address.
  if (!config.is_set("listen") && config.get("no-auth") != "true") {
    std::ignore = config.set("listen", "0.0.0.0:0");
  }
  if (!config.is_set("backlog")) {
    std::ignore = config.set("backlog", "1048576");
  }
  return config;
}

std::string explain(const Error& error) {
  std::string text = error.message();
  if (error.code() == Errc::auth_failed || text.find("key file") != std::string::npos) {
    text +=
        ". Every agent needs the same cluster key: copy ~/.config/railyard/key to each host, name "
        "a file in RAILYARD_KEY_FILE, or put the output of one `openssl rand -hex 32` in "
        "RAILYARD_KEY";
  }
  return text;
}

Result<std::unique_ptr<Engine>> Engine::start(std::string name, const Parameters& parameters) {
  if (name.size() > longest_name) {
    return Error(Errc::too_large,
                 "an agent's name can have " + std::to_string(longest_name) + " bytes; shorten it");
  }
  auto node = configure(parameters).and_then([](const Config& all) { return Node::start(all); });
  if (!node) {
    return node.error();
  }
  std::unique_ptr<Engine> engine(new Engine(std::move(name), std::move(*node)));
  const auto serve = [&engine](const Worker& worker) { engine->serve(worker); };
  if (const Status launched = engine->node_.launch(serve, Pinning::leave); !launched) {
    return launched.error();
  }
  // Most agents never turn to themselves, so this one is dialled at its first use.
  if (const auto self = engine->make_peer(engine->name_, engine->contact()); !self) {
    return self.error();
  }
  return engine;
}

void Engine::serve(const Worker& worker) {
  worker.on_accept([prefix = prefix_of(node_)](const Session& session, Bytes greeting) -> Status {
    if (!as_text(greeting).starts_with(prefix)) {
      return Error(Errc::rejected, "another NIXL agent has this address now; load its metadata");
    }
    session.set_user_data(std::make_shared<std::string>(as_text(greeting).substr(prefix.size())));
    return {};
  });
  worker.on_message(notification_handler, [this](const Message& message) {
    // Only the sessions that we have accepted have a sender's name.
    if (const auto* const sender = static_cast<const std::string*>(message.session().user_data())) {
      const std::lock_guard lock(inbox_mutex_);
      inbox_.emplace_back(*sender, message.text());
    }
  });
}

Result<MemoryId> Engine::register_memory(MutableBytes bytes) {
  auto region = node_.register_memory(bytes);
  if (!region && region.error().code() == Errc::access_denied) {
    region = node_.register_memory(bytes, Rights::read);
  }
  if (!region) {
    return region.error();
  }
  return memory_.add(std::move(*region));
}

std::string Engine::contact() const { return prefix_of(node_) + node_.address(); }

Result<std::shared_ptr<Peer>> Engine::make_peer(const std::string& name, std::string_view contact) {
  const std::size_t at = contact.find('@');
  if (at >= longest_prefix) {
    return Error(Errc::invalid_argument,
                 "the agent's metadata is damaged, or from another release of this back end");
  }
  const std::lock_guard lock(peers_mutex_);
  return peers_[name] = std::make_shared<Peer>(node_.worker(peers_made_++ % node_.worker_count()),
                                               std::string(contact.substr(at + 1)),
                                               std::string(contact.substr(0, at + 1)) + name_);
}

Status Engine::add_peer(const std::string& name, std::string_view contact) {
  const auto made = make_peer(name, contact);
  const auto session = made ? (*made)->session() : made.error();
  if (!session) {
    remove_peer(name);
    return session.error();
  }
  return {};
}

void Engine::remove_peer(const std::string& name) {
  const std::lock_guard lock(peers_mutex_);
  peers_.erase(name);
}

Result<std::shared_ptr<Peer>> Engine::peer(const std::string& name) {
  const std::lock_guard lock(peers_mutex_);
  const auto found = peers_.find(name);
  if (found == peers_.end()) {
    return Error(Errc::invalid_argument, "the agent '" + name + "' is unknown; load its metadata");
  }
  return found->second;
}

Result<std::unique_ptr<Transfer>> Engine::prepare(Direction direction, const std::string& peer_name,
                                                  std::span<const Descriptor> local,
                                                  std::span<const Descriptor> remote) {
  auto target = peer(peer_name);
  auto lists = target ? memory_.pair(local, remote) : target.error();
  if (!lists) {
    return lists.error();
  }
  return std::make_unique<Transfer>(std::move(*target), direction, std::move(*lists));
}

Status Engine::notify(const std::string& peer_name, std::string_view text) {
  const auto target = peer(peer_name);
  return target ? (*target)->notify(text) : target.error();
}

Notifications Engine::take_notifications() {
  const std::lock_guard lock(inbox_mutex_);
  return std::exchange(inbox_, {});
}

}  // namespace railyard::nixl_plugin
