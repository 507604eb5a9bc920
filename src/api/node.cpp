// The public `Node` and `Region`.

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "node/node_core.hpp"
#include "slowpath/background.hpp"
#include "worker/wait.hpp"

namespace railyard {
namespace {

PeerInfo info_of(const NodeInfo& node_info) {
  PeerInfo info{node_info.incarnation,
                node_info.name,
                node_info.address,
                node_info.versions.oldest,
                node_info.versions.newest,
                node_info.workers,
                {}};
  for (const pmd::RailInfo& rail : node_info.rails) {
    info.rails.push_back({rail.nid.to_string(), std::string(rail.nid.net.driver()), rail.up});
  }
  return info;
}

Error unusable_region() {
  return in_forked_child()
             ? forked_child_error()
             : fail(Errc::invalid_argument, "the region is empty, or has been moved from");
}

Status may_wait(const NodeCore& core) {
  if (in_forked_child()) {
    return forked_child_error();
  }
  return core.in_callback() ? Error(Errc::would_deadlock) : Status();
}

template <class Answer>
Result<Answer> ask_slow_path(const NodeCore& core, Function<Result<Answer>(SlowPath&)> question) {
  if (in_forked_child() || core.on_slow_path()) {
    return in_forked_child() ? forked_child_error() : Error(Errc::would_deadlock);
  }
  return core.proxy().ask(std::move(question));
}

}  // namespace

Result<Node> Node::start(const Config& config) {
  auto core = NodeCore::start(config);
  flush_log();  // Its warnings come before whatever the caller says next.
  if (!core) {
    return core.error();
  }
  return Node(std::move(*core));
}

Result<Node> Node::start(int argc, const char* const* argv) {
  const auto config = Config::from_arguments(argc, argv);
  return config ? start(*config) : Result<Node>(config.error());
}

Node::Node(std::unique_ptr<NodeCore> core) noexcept : core_(std::move(core)) {}

Node::Node(Node&& other) noexcept = default;

Node& Node::operator=(Node&& other) noexcept {
  const Node old(std::exchange(core_, std::move(other.core_)));
  return *this;
}

Node::~Node() {
  const Deadline deadline = after(std::chrono::seconds(1));
  if (in_forked_child()) {
    std::ignore = core_.release();  // The node is the parent's.
  } else if (core_ && core_->in_callback()) {
    // The node cannot wait here for the worker that this callback is running on.
    run_in_background(
        [core = std::move(core_), deadline] { std::ignore = core->shutdown(deadline); });
  } else if (core_) {
    std::ignore = core_->shutdown(deadline);
    core_.reset();
    flush_log();  // What the log sink refers to may be the next to go.
  }
}

const std::string& Node::address() const noexcept { return core_->address(); }
const std::string& Node::name() const noexcept { return core_->name(); }
std::uint64_t Node::incarnation() const noexcept { return core_->incarnation(); }
unsigned Node::worker_count() const noexcept {
  return static_cast<unsigned>(core_->workers().size());
}
Worker Node::worker(unsigned index) const { return core_->handle(index); }

Result<Worker> Node::attach(Pinning pinning) {
  return in_forked_child() ? forked_child_error() : core_->attach(pinning);
}

Status Node::launch(const Function<void(const Worker&)>& setup, Pinning pinning) {
  return in_forked_child() ? forked_child_error() : core_->launch(setup, pinning);
}

Status Node::shutdown(Deadline deadline) {
  return in_forked_child() ? forked_child_error() : core_->shutdown(deadline);
}

Result<Region> Node::register_memory(MutableBytes memory, Rights rights) {
  return RegionCore::register_memory(core_->memory(), memory, rights);
}

void Node::register_memory(MutableBytes memory, Rights rights,
                           Function<void(Result<Region>)> on_done) {
  if (in_forked_child()) {
    on_done(forked_child_error());
    return;
  }
  run_in_background([domain = core_->memory(), memory, rights, on_done = std::move(on_done)] {
    run_guarded([&] { on_done(RegionCore::register_memory(domain, memory, rights)); });
  });
}

Result<Region> Node::allocate(std::size_t size, Rights rights) {
  return RegionCore::allocate(core_->memory(), size, rights);
}

Result<Region> Node::allocate_on(std::string_view device, std::size_t size, Rights rights) {
  return RegionCore::allocate_on(core_->memory(), device, size, rights);
}

Result<PeerInfo> Node::discover(std::string_view address) {
  const auto endpoint = Endpoint::parse_peer(address);
  if (!endpoint) {
    return endpoint.error();
  }
  if (const Status may = may_wait(*core_); !may) {
    return may.error();
  }
  Wait wait;
  Result<PeerInfo> result = Error(Errc::peer_lost);
  core_->proxy().table().look_up(*endpoint, PeerTable::Age::fresh,
                                 [&](const auto& entry, const Status& found) {
                                   if (!found) {
                                     result = found.error();
                                   } else if (const auto latest = entry->result()) {
                                     result = info_of(latest->node_info);
                                   }
                                   wait.finish();
                                 });
  wait.until_finished();
  return result;
}

Result<NodeStatus> Node::status() const {
  return ask_slow_path<NodeStatus>(*core_, [](SlowPath& slow) { return slow.status(); });
}

Result<Config> Node::config() const {
  return ask_slow_path<Config>(*core_, [](SlowPath& slow) { return slow.config(); });
}

Status Node::reload_cluster_keys() {
  const auto keys = core_->read_keys();
  if (!keys) {
    return keys.error();
  }
  return ask_slow_path<void>(*core_, [&](SlowPath& slow) {
    core_->use_keys(*keys);
    slow.discovery().on_keys_changed();
    return Status();
  });
}

Status Node::change_rails(const RailChange& change) {
  if (const Status may = may_wait(*core_); !may) {
    return may.error();
  }
  Wait wait(core_->workers());
  Status result = Error(Errc::shut_down);
  // The wait ends when the callback is destroyed, whether or not it has run.
  std::unique_ptr<Wait, decltype([](Wait* waiting) { waiting->finish(); })> token(&wait);
  core_->proxy().post([change, &result, token = std::move(token)](SlowPath& slow) mutable {
    slow.rail_manager().apply(
        change, [&result, token = std::move(token)](const Status& status) { result = status; });
  });
  wait.until_finished();
  return result;
}

PathCache Node::path_cache() const { return core_->paths(); }

Result<Key> Region::issue_key(std::size_t offset, std::size_t size, Rights rights) const {
  return core_ != nullptr && !in_forked_child() ? core_->issue_key(offset, size, rights)
                                                : unusable_region();
}

Status Region::revoke(const Key& key, Function<void()> on_done) const {
  return core_ != nullptr && !in_forked_child() ? core_->revoke(key, std::move(on_done))
                                                : unusable_region();
}

Status Region::revoke_and_wait(const Key& key) const {
  if (WorkerCore::in_callback()) {
    return Error(Errc::would_deadlock);
  }
  if (core_ == nullptr || in_forked_child()) {
    return unusable_region();
  }
  Wait wait(core_->domain());
  Status begun = core_->revoke(key, [&wait] { wait.finish(); });
  if (begun) {
    wait.until_finished();
  }
  return begun;
}

}  // namespace railyard
