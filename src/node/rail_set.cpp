#include "node/rail_set.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "ib_pmd/rail.hpp"
#include "shm_pmd/rail.hpp"
#include "tcp_pmd/rail.hpp"

namespace railyard {
namespace {

// A wildcard listener can be reached at millions of loopback addresses.
constexpr std::size_t most_rails = 256;
constexpr unsigned full_health = 1000;

pmd::OpenRails* driver_of(NetType type) {
  switch (type) {
    case NetType::shm:
      return shm::open_rails;
    case NetType::o2ib:
      return ib::open_rails;
    case NetType::tcp:
      return tcp::open_rails;
    default:
      return nullptr;
  }
}

std::string list_nids(std::span<const pmd::RailInfo> rails) {
  std::vector<std::string> nids;
  for (const pmd::RailInfo& rail : rails) {
    nids.push_back(rail.nid.to_string() + (rail.up ? "" : " (down)"));
  }
  return nids.empty() ? "none" : join(nids);
}

}  // namespace

Status RailSet::open() {
  for (const RailSpec& spec : settings_.nets) {
    const std::size_t before = rails_.size();
    if (Status opened = open(spec); !opened) {
      return opened;
    }
    if (rails_.size() == before) {
      log(LogLevel::warning, "found no device for net {}", spec.net.to_string());
    }
  }
  if (!settings_.nets.empty()) {
    return rails_.empty() ? fail(Errc::no_device,
                                 "found no device for any net of --net; check "
                                 "`ibv_devices` and `ip link`, or leave --net out")
                          : Status();
  }
  for (const NetType type : {NetType::shm, NetType::o2ib}) {
    const Net net{type};
    if (const Status opened = open({.net = net, .device = {}, .settings = {}}); !opened) {
      log(LogLevel::warning, "not using {}: {}", net.to_string(), opened.error().detail());
    }
  }
  if (!context_.discovery_address.is_wildcard()) {
    default_tcp_rail(context_.discovery_address);
  }
  return {};
}

Status RailSet::open(const RailSpec& spec) {
  pmd::OpenRails* const open_rails = driver_of(spec.net.type);
  if (open_rails == nullptr) {
    return fail(Errc::no_device, "this build has no {} driver; use shm, tcp or o2ib",
                spec.net.driver());
  }
  auto opened = open_rails(spec, context_);
  if (!opened) {
    return opened.error();
  }
  for (auto& rail : *opened) {
    rails_.push_back({std::move(rail), spec.priority});
  }
  return {};
}

unsigned RailSet::default_tcp_rail(const SocketAddress& local) {
  auto found = std::ranges::find_if(
      rails_, [&](const Entry& entry) { return entry.follows && entry.follows->same_host(local); });
  if (found == rails_.end()) {
    if (rails_.size() < most_rails) {
      rails_.push_back({tcp::open_default_rail(local, context_), 0, local});
    }
    found = rails_.end() - 1;
  }
  return static_cast<unsigned>(found - rails_.begin());
}

unsigned RailSet::index_of(const pmd::Rail& rail) const {
  const auto found =
      std::ranges::find(rails_, &rail, [](const Entry& entry) { return entry.rail.get(); });
  return static_cast<unsigned>(found - rails_.begin());
}

std::vector<std::shared_ptr<pmd::Registrar>> RailSet::registrars() const {
  std::vector<std::shared_ptr<pmd::Registrar>> all;
  all.reserve(rails_.size());
  for (const Entry& entry : rails_) {
    all.push_back(entry.rail->registrar());
  }
  return all;
}

std::vector<NodeStatus::Rail> RailSet::status() const {
  std::vector<NodeStatus::Rail> all;
  for (const Entry& entry : rails_) {
    const pmd::RailInfo info = entry.rail->describe();
    NodeStatus::Rail& rail =
        all.emplace_back(info.nid.to_string(), std::string(info.nid.net.driver()),
                         entry.rail->device(), info.up ? "up" : "down", info.up ? full_health : 0);
    for (const auto& [worker, port] : entry.ports) {
      rail.tx_bytes += port.traffic->tx_bytes.get();
      rail.rx_bytes += port.traffic->rx_bytes.get();
    }
  }
  return all;
}

std::vector<unsigned> RailSet::visible(const pmd::Route& route) {
  std::vector<unsigned> indexes;
  for (unsigned index = 0; index < rails_.size(); ++index) {
    if (!rails_[index].follows) {
      indexes.push_back(index);
    }
  }
  if (settings_.nets.empty()) {
    indexes.push_back(default_tcp_rail(route.local));
  }
  return indexes;
}

Result<std::vector<RailPair>> RailSet::pairs_with(const NodeCard& peer, const pmd::Route& route) {
  std::vector<RailPair> pairs;
  std::vector<pmd::RailInfo> ours;
  for (const unsigned local : visible(route)) {
    const pmd::RailInfo& info = ours.emplace_back(at(local).describe());
    for (unsigned remote = 0; remote < peer.rails.size(); ++remote) {
      const pmd::RailInfo& theirs = peer.rails[remote];
      const bool fits = info.up && theirs.up && info.nid.net == theirs.nid.net;
      if (const auto distance = fits ? at(local).distance_to(theirs, route) : std::nullopt) {
        pairs.push_back({local, remote, rails_[local].priority, info.nid.net.type, *distance});
      }
    }
  }
  if (pairs.empty()) {
    return fail(Errc::incompatible,
                "none of this node's rails ({}) can reach one of the peer's ({}); give both a net "
                "in common with --net",
                list_nids(ours), list_nids(peer.rails));
  }
  return rank(std::move(pairs), turn_++);
}

Result<RailPort> RailSet::port(unsigned rail, const std::shared_ptr<SessionHost>& worker,
                               int numa_node) {
  auto& ports = rails_.at(rail).ports;
  if (const auto found = ports.find(worker->index()); found != ports.end()) {
    return found->second;
  }
  auto opened =
      at(rail).open_port({numa_node, settings_.session.credit_pool, settings_.send_credits});
  if (!opened) {
    return opened.error();
  }
  worker->loop().mailbox().post([&loop = worker->loop(), port = *opened] { loop.add(port); });
  return ports[worker->index()] = {rail, std::move(*opened), std::make_shared<Traffic>()};
}

bool RailSet::adopt(std::string_view magic, Fd socket) {
  if (magic != as_text(std::as_bytes(std::span(tcp::lane_magic)))) {
    return false;
  }
  const SocketAddress local = SocketAddress::local_of(socket);
  pmd::Rail* best = settings_.nets.empty() ? &at(default_tcp_rail(local)) : nullptr;
  for (const Entry& entry : rails_) {
    const Nid nid = entry.rail->describe().nid;
    if (nid.net.type == NetType::tcp && (best == nullptr || nid.address == local.host())) {
      best = entry.rail.get();
    }
  }
  if (best != nullptr) {
    tcp::adopt(*best, std::move(socket));
  }
  return best != nullptr;
}

}  // namespace railyard
