#include "connect/rail_set.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "tcp_pmd/rail.hpp"

namespace railyard {

// NOLINTBEGIN(readability-redundant-declaration): some drivers' headers are included too
#define RAILYARD_DRIVER(net, name, ...) \
  namespace name {                      \
  pmd::OpenRails open_rails;            \
  }
#include "base/drivers.inc"
// NOLINTEND(readability-redundant-declaration)

namespace {

// A wildcard listener can be reached at millions of loopback addresses.
constexpr std::size_t most_rails = 256;

constexpr std::array drivers = {
#define RAILYARD_DRIVER(net, name, ...) &name::open_rails,
#include "base/drivers.inc"
};

/// Stands in for the driver of a rail whose device has gone.
class ClosedRail final : public pmd::Rail {
 public:
  explicit ClosedRail(const pmd::Rail& gone) : info_(gone.describe()), device_(gone.device()) {}

  [[nodiscard]] pmd::RailInfo describe() const override { return info_; }
  [[nodiscard]] std::string device() const override { return device_; }
  [[nodiscard]] bool is_defunct() const override { return true; }
  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& /*peer*/,
                                                    const pmd::Route& /*route*/) const override {
    return {};
  }
  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    return fail(Errc::unreachable, "{} has been reset or removed; see the kernel's log", device_);
  }
  /// Nothing calls this, since it needs a port.
  std::unique_ptr<pmd::Attempt> connect(
      const std::shared_ptr<pmd::Port>& /*port*/, const pmd::RailInfo& /*peer*/,
      const pmd::Route& /*route*/, Bytes /*ticket*/,
      Function<void(Result<pmd::Connection>)> /*on_done*/) override {
    return {};
  }

 private:
  pmd::RailInfo info_;
  std::string device_;
};

/// Whether the rail's driver is of this type, and not a stand-in.
bool is_open_as(const LocalRail& rail, NetType type) {
  return rail.spec.net.type == type && !rail.driver->is_defunct();
}

void drop_ports(LocalRail& rail) {
  for (const auto& [worker, port] : std::exchange(rail.ports, {})) {
    worker->loop().mailbox().post(
        [&loop = worker->loop(), gone = port.port] { loop.remove(gone); });
  }
}

bool is_named(const LocalRail& rail, std::string_view name) {
  const std::string device = rail.driver->device();
  return name == device || name == device.substr(0, device.find(':')) ||
         name == rail.driver->describe().nid.address;
}

std::string describe_fault(const LocalRail& rail) {
  if (rail.failed_by_drill) {
    return "failed";
  }
  if (rail.fault.drop_share != 0) {
    return fmt::format("drops {:g}% of frames", rail.fault.drop_share * 100);
  }
  return rail.fault == Fault{} ? "" : "delays frames by " + format_duration(rail.fault.delay);
}

}  // namespace

pmd::RailInfo LocalRail::describe() const {
  pmd::RailInfo info = driver->describe();
  info.up = info.up && !driver->is_defunct() && !failed_by_drill && stage != Stage::abandoned;
  info.id = id;
  info.priority = priority;
  info.lanes_are_set = spec.lanes != 0;
  info.lanes = info.lanes_are_set ? spec.lanes : info.lanes;
  info.numa_node = position.numa_node;
  info.gpu_distances = position.gpu_distances;
  info.leaving = stage >= Stage::draining;
  return info;
}

RailSet::RailSet(const Settings& settings, Topology topology, pmd::RailContext context,
                 ib::Hooks ib_hooks, efa::Hooks efa_hooks, Function<void()> on_change)
    : settings_(settings),
      topology_(std::move(topology)),
      context_(std::move(context)),
      on_change_(std::move(on_change)),
      follows_discovery_(settings.nets.empty()) {
  context_.state<ib::Hooks>() = std::move(ib_hooks);
  context_.state<efa::Hooks>() = std::move(efa_hooks);
  // The review is deferred, since the driver may be in the middle of opening a rail.
  context_.on_change = [this] { context_.loop.inbox()->post([this] { review(); }); };
}

Status RailSet::open() {
  for (const RailSpec& spec : settings_.nets) {
    const auto opened = open(spec);
    if (!opened) {
      return opened.error();
    }
    note_net(spec);
    if (opened->empty()) {
      log(LogLevel::warning, "found no further device for net {}", spec.net.to_string());
    }
  }
  if (!settings_.nets.empty()) {
    return rails_.empty() ? fail(Errc::no_device,
                                 "found no device for any net of --net; check "
                                 "`ibv_devices` and `ip link`, or leave --net out")
                          : Status();
  }
  for (const NetTraits& kind : net_kinds) {
    if (!kind.by_default) {
      continue;
    }
    const RailSpec spec{.net = {kind.type}, .device = {}, .settings = {}};
    note_net(spec);
    if (const auto opened = open(spec); !opened) {
      log(LogLevel::warning, "not using {}: {}", spec.to_string(), opened.error().detail());
    }
  }
  if (!context_.discovery_address.is_wildcard()) {
    default_tcp_rail(context_.discovery_address);
  }
  return {};
}

Result<std::vector<LocalRail*>> RailSet::open(const RailSpec& spec) {
  auto opened = drivers.at(static_cast<std::size_t>(spec.net.type))(spec, context_);
  if (!opened) {
    return opened.error();
  }
  if (rails_.size() + opened->size() > most_rails || next_id_ + opened->size() > UINT16_MAX) {
    return fail(Errc::too_large,
                "a node can have {} rails at once, and {} in its life; remove some, or restart it",
                most_rails, UINT16_MAX);
  }
  std::vector<LocalRail*> added;
  for (auto& driver : *opened) {
    const auto is_same = [&](const auto& entry) {
      const pmd::Rail& other = *entry.second.driver;
      // A large EFA NID changes each time that its device is opened.
      const Nid nid = other.describe().nid;
      return !other.is_defunct() && other.device() == driver->device() &&
             (nid == driver->describe().nid ||
              (nid.net == spec.net && spec.net.type == NetType::efa));
    };
    if (std::ranges::none_of(rails_, is_same)) {
      added.push_back(&add(std::move(driver), spec));
    }
  }
  return added;
}

std::vector<LocalRail*> RailSet::open_missing(NetType type) {
  std::map<std::string, RailSpec> specs;
  for (const RailSpec& net : whole_nets_) {
    specs.emplace(net.to_string(), net);
  }
  const auto whole = specs;
  for (const auto& [id, rail] : rails_) {
    if (rail.is_missing()) {
      specs.emplace(rail.spec.to_string(), rail.spec);
    }
  }
  std::erase_if(specs, [type](const auto& entry) { return entry.second.net.type != type; });

  std::vector<LocalRail*> joining;
  for (auto& [text, spec] : specs) {
    for (const auto& [id, rail] : rails_) {
      const bool is_sought = rail.is_missing() && rail.spec.to_string() == text;
      if (spec.device.empty() && rail.spec.net == spec.net && !is_sought) {
        spec.except.insert(rail.driver->device());
      }
    }
    const auto opened = open(spec);
    if (!opened) {
      const Errc code = opened.error().code();
      const bool is_early =
          code == Errc::no_device || code == Errc::try_again || code == Errc::in_use;
      log(is_early ? LogLevel::info : LogLevel::warning, "cannot open {} yet: {}", text,
          opened.error().detail());
      continue;
    }
    for (LocalRail* const rail : *opened) {
      rail->stage = LocalRail::Stage::joining;
      if (!spec.except.contains(rail->driver->device()) &&
          (whole.contains(text) || predecessor_of(*rail) != nullptr)) {
        joining.push_back(rail);
      } else {
        rails_.erase(std::uint16_t{rail->id});
      }
    }
  }
  return joining;
}

LocalRail* RailSet::predecessor_of(const LocalRail& rail) {
  const auto is_succeeded = [&rail](const LocalRail& old) {
    const bool same_device = old.driver->device() == rail.driver->device();
    if (!old.spec.net.traits().on_interface) {
      return same_device;
    }
    // An interface can have several addresses, and an address can move to another interface.
    return old.spec.device.empty()
               ? same_device || old.driver->describe().nid == rail.driver->describe().nid
               : old.spec.device == rail.spec.device;
  };
  for (auto& [id, old] : rails_) {
    if (old.is_missing() && old.spec.net == rail.spec.net && is_succeeded(old)) {
      return &old;
    }
  }
  return nullptr;
}

void RailSet::note_net(const RailSpec& spec) {
  if (spec.device.empty()) {
    std::erase_if(whole_nets_, [&](const RailSpec& other) { return other.net == spec.net; });
    whole_nets_.push_back(spec);
  }
}

void RailSet::leave_out(const LocalRail& rail) {
  const auto whole = std::ranges::find(whole_nets_, rail.spec.net, &RailSpec::net);
  if (whole == whole_nets_.end()) {
    return;
  }
  whole->except.insert(rail.driver->device());
  if (std::ranges::none_of(rails_, [&](const auto& entry) {
        return entry.second.spec.net == whole->net && entry.second.is_settled();
      })) {
    whole_nets_.erase(whole);
  }
}

bool RailSet::is_whole(const RailSpec& spec) const {
  return std::ranges::any_of(whole_nets_, [&](const RailSpec& net) {
    return net.except.empty() && net.to_string() == spec.to_string();
  });
}

LocalRail& RailSet::add(std::unique_ptr<pmd::Rail> driver, RailSpec spec) {
  LocalRail& rail = rails_[next_id_];
  rail.id = next_id_++;
  rail.priority = spec.priority;
  rail.spec = std::move(spec);
  rail.spec.except.clear();
  rail.position = topology_.locate(driver->device());
  rail.link_up = driver->describe().up;
  rail.driver = std::move(driver);
  return rail;
}

void RailSet::close(LocalRail& rail) {
  drop_ports(rail);
  rail.driver = std::make_unique<ClosedRail>(*rail.driver);
  rail.stage = LocalRail::Stage::closed;
}

void RailSet::erase(LocalRail& rail) {
  drop_ports(rail);
  follows_discovery_ = follows_discovery_ && !rail.follows;
  const std::uint16_t id = rail.id;
  rails_.erase(id);
  on_change_();
}

LocalRail* RailSet::default_tcp_rail(const SocketAddress& local) {
  for (auto& [id, rail] : rails_) {
    if (rail.follows && rail.follows->same_host(local)) {
      return &rail;
    }
  }
  if (!follows_discovery_ || rails_.size() >= most_rails || next_id_ == UINT16_MAX) {
    return nullptr;
  }
  LocalRail& rail = add(tcp::open_default_rail(local, context_),
                        {.net = {NetType::tcp}, .device = local.host(), .settings = {}});
  rail.follows = local;
  return &rail;
}

void RailSet::review() {
  for (auto& [id, rail] : rails_) {
    const pmd::RailInfo info = rail.describe();
    if (std::exchange(rail.link_up, info.up) != info.up) {
      log(LogLevel::warning, "rail {} is {}", info.nid.to_string(), info.up ? "up again" : "down");
      if (!info.up) {
        rail.health.on_failure(context_.loop.now());
      }
    }
    rail.recovery.reset();
    if (rail.link_up && rail.health.score() != Health::full) {
      recover(rail);
    }
  }
  on_change_();
}

/// A link earns its score back by staying up.
void RailSet::recover(LocalRail& rail) {
  rail.recovery = context_.loop.after(Health::probe_interval, [this, &rail] {
    const Health before = rail.health;
    rail.health.on_answer(context_.loop.now());
    if (rail.health.score() != Health::full) {
      recover(rail);
    }
    if (before.failed() != rail.health.failed() || rail.health.score() == Health::full) {
      on_change_();
    }
  });
}

LocalRail* RailSet::find(std::uint16_t id) {
  const auto found = rails_.find(id);
  return found == rails_.end() ? nullptr : &found->second;
}

LocalRail* RailSet::find_for(std::uint16_t id, const pmd::Rail& entrance) {
  LocalRail* const rail = find(id);
  // TCP rails share the discovery port, and one address may be on several nets.
  const auto is_tcp = [](const pmd::Rail& one) {
    return one.describe().nid.net.type == NetType::tcp;
  };
  const bool fits = rail != nullptr && (rail->driver.get() == &entrance ||
                                        (is_tcp(*rail->driver) && is_tcp(entrance)));
  return fits ? rail : nullptr;
}

Result<std::vector<LocalRail*>> RailSet::select(std::string_view text) {
  text = trim(text);
  const auto nid = Nid::parse(text);
  const auto specs = parse_net_spec(text).value_or(std::vector<RailSpec>());
  std::vector<LocalRail*> selected;
  std::vector<std::string> known;
  for (auto& [id, rail] : rails_) {
    const Nid own = rail.driver->describe().nid;
    const auto names_it = [&own, &candidate = rail](const RailSpec& spec) {
      return spec.net == own.net && (spec.device.empty() || is_named(candidate, spec.device));
    };
    if (text == "all" || (nid && *nid == own) || is_named(rail, text) ||
        std::ranges::any_of(specs, names_it)) {
      selected.push_back(&rail);
    }
    known.push_back(fmt::format("{} ({})", own.to_string(), rail.driver->device()));
  }
  if (selected.empty()) {
    return fail(Errc::no_device, "the node has no rail {}; it has {}", quote(text), join(known));
  }
  return selected;
}

std::vector<LocalRail*> RailSet::visible(const pmd::Route& route) {
  const LocalRail* const followed = route.is_tcp() ? default_tcp_rail(route.local) : nullptr;
  std::vector<LocalRail*> shown;
  for (auto& [id, rail] : rails_) {
    if (rail.stage != LocalRail::Stage::joining && (!rail.follows || &rail == followed)) {
      shown.push_back(&rail);
    }
  }
  return shown;
}

Result<RailPort> RailSet::port(LocalRail& rail, const std::shared_ptr<SessionHost>& worker) const {
  if (const auto found = rail.ports.find(worker); found != rail.ports.end()) {
    return found->second;
  }
  auto opened = rail.driver->open_port(
      {worker->numa_node(), settings_.session.credit_pool, settings_.send_credits});
  if (!opened) {
    return opened.error();
  }
  worker->loop().mailbox().post([&loop = worker->loop(), port = *opened] { loop.add(port); });
  return rail.ports[worker] = {rail.id, std::move(*opened), rail.driver->registrar() != nullptr};
}

bool RailSet::adopt(std::string_view magic, Fd socket) {
  if (magic != as_text(std::as_bytes(std::span(tcp::lane_magic)))) {
    return false;
  }
  // Any TCP rail can take the connection, since the ticket names the right one.
  for (const auto& [id, rail] : rails_) {
    if (is_open_as(rail, NetType::tcp)) {
      tcp::adopt(*rail.driver, std::move(socket));
      return true;
    }
  }
  return false;
}

std::vector<std::pair<Net, SocketAddress>> RailSet::efa_prefixes() const {
  std::vector<std::pair<Net, SocketAddress>> prefixes;
  for (const auto& [id, rail] : rails_) {
    const Net net = rail.driver->describe().nid.net;
    if (const auto prefix =
            is_open_as(rail, NetType::efa) ? efa::host_address_of(*rail.driver) : std::nullopt) {
      prefixes.emplace_back(net, *prefix);
    }
  }
  return prefixes;
}

Result<std::unique_ptr<pmd::Attempt>> RailSet::open_stream(const Nid& peer,
                                                           Function<void(Result<Fd>)> on_done) {
  std::vector<pmd::Rail*> usable;
  for (const auto& [id, rail] : rails_) {
    if (const pmd::RailInfo info = rail.describe();
        info.nid.net == peer.net && info.up && !info.leaving) {
      usable.push_back(rail.driver.get());
    }
  }
  if (usable.empty()) {
    return fail(Errc::no_device,
                "this node has no rail on {}; add one with --net, or use the peer's host address",
                peer.net.to_string());
  }
  return efa::open_stream(usable, peer, std::move(on_done));
}

void RailSet::on_note(std::uint64_t peer, Bytes note) {
  for (const auto& [id, rail] : rails_) {
    ib::on_note(*rail.driver, peer, note);
  }
}

void RailSet::warn_if_far(const SessionHost& worker) const {
  std::vector<std::string> far;
  for (const auto& [id, rail] : rails_) {
    if (rail.position.numa_node == unknown_numa_node) {
      continue;
    }
    if (cost_of({.local = rail.position}, {worker.numa_node()}).numa_distance == 0) {
      return;
    }
    far.push_back(fmt::format("{} is on node {}", rail.driver->device(), rail.position.numa_node));
  }
  if (!far.empty()) {
    log(LogLevel::warning,
        "worker {} is on NUMA node {}, far from all its rails ({}); choose its CPU with -l, as "
        "`railyard topo` suggests",
        worker.index(), worker.numa_node(), join(far));
  }
}

NodeStatus::Rail RailSet::status_of(const LocalRail& rail, std::optional<Health> worked) {
  const pmd::RailInfo info = rail.describe();
  const bool degraded = rail.health.degraded() || (worked && worked->degraded());
  const char* const condition = degraded ? "degraded" : "up";
  const char* const state = info.up ? condition : "down";
  NodeStatus::Rail status;
  rail.counters->read(status);
  status.nid = info.nid.to_string();
  status.driver = info.nid.net.driver();
  status.device = rail.driver->device();
  status.state = info.leaving ? "draining" : state;
  status.health = info.up ? std::min(rail.health.score(), worked.value_or(Health()).score()) : 0;
  status.priority = rail.priority;
  status.numa = rail.position.numa_node;
  status.pci = rail.position.pci;
  status.fault = describe_fault(rail);
  const pmd::PacketDrops drops = rail.driver->packet_drops();
  status.foreign_packets = drops.foreign;
  status.damaged_packets = drops.damaged;
  status.missed_packets = drops.missed;
  for (const auto& [worker, port] : rail.ports) {
    status.stray_frames += port.port->stray_frames();
  }
  return status;
}

}  // namespace railyard
