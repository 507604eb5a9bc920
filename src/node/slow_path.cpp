#include "node/slow_path.hpp"

#include <algorithm>

#include <rte_eal.h>

#include "discovery/own_address.hpp"
#include "lcore/thread.hpp"
#include "monitor/prometheus.hpp"
#include "node/running_config.hpp"

namespace railyard {
namespace {

std::vector<std::string> gpu_addresses(const Topology& topology) {
  std::vector<std::string> addresses;
  for (const topo::PartId gpu : topology.machine().gpus) {
    addresses.push_back(topology.machine().parts[gpu].pci->to_string());
  }
  return addresses;
}

NodeStatus::Gpu status_of(GpuUse& use, RailSet& rails) {
  constexpr std::array names{"staged", "dma-buf", "peermem"};
  NodeStatus::Gpu gpu{use.name, use.pci, use.staged_bytes, use.ipc_bytes, {}};
  const std::lock_guard lock(use.mutex);
  for (const auto& [id, rail] : rails.all()) {
    const Nid nid = rail.driver->describe().nid;
    if (const auto found = use.latest_by_rail.find(id); found != use.latest_by_rail.end()) {
      gpu.rails.push_back({nid.to_string(), names.at(static_cast<std::size_t>(found->second))});
    } else if (!rail.driver->registrar()) {
      const bool shares = nid.net.traits().same_host && gpu.ipc_bytes != 0;
      gpu.rails.push_back({nid.to_string(), shares ? "ipc" : "staged"});
    }
  }
  return gpu;
}

}  // namespace

Result<std::unique_ptr<SlowPath>> SlowPath::create(const Settings& settings,
                                                   std::uint64_t incarnation, unsigned workers) {
  auto listener = listen_at(settings.listen);
  if (!listener) {
    return settings.blame("listen", listener.error());
  }
  auto loop = EventLoop::create();
  if (!loop) {
    return loop.error();
  }
  auto topology = Topology::load(settings.topology);
  if (!topology) {
    return topology.error();
  }
  auto self = std::make_unique<SlowPath>(settings, incarnation, workers, std::move(*topology),
                                         std::move(*loop), std::move(*listener));
  auto control =
      ControlSocket::open(*self->loop_, settings.name,
                          {[&slow = *self] { return to_json(slow.status()); },
                           [&slow = *self] { return slow.config().to_yaml(); },
                           [&slow = *self](const RailChange& change, RailManager::Done on_done) {
                             slow.rail_manager_.apply(change, std::move(on_done));
                           },
                           [&slow = *self](const PathCacheRequest& request) {
                             return slow.path_cache_.control(request);
                           }});
  if (!control) {
    return settings.blame("name", control.error());
  }
  self->control_socket_ = std::move(*control);
  if (const Status opened = self->open_rails(); !opened) {
    return settings.blame("net", opened.error());
  }
  if (const Status opened = self->open_metrics(); !opened) {
    return settings.blame("metrics", opened.error());
  }
  return self;
}

Status SlowPath::open_metrics() {
  if (!settings_.metrics) {
    return {};
  }
  auto endpoint =
      MetricsEndpoint::open(*loop_, *settings_.metrics, [this] { return to_prometheus(status()); });
  if (!endpoint) {
    return endpoint.error();
  }
  metrics_ = std::move(*endpoint);
  return {};
}

Status SlowPath::open_rails() {
  Status status = rails_.open();
  proxy_->table().set_efa_prefixes(rails_.efa_prefixes());
  for (const auto& [id, rail] : rails_.all()) {
    const Registry::Nic nic = rail.nic();
    status = status && nic.registrar ? registry_->add_rail(id, nic) : status;
  }
  return status;
}

SlowPath::SlowPath(const Settings& settings, std::uint64_t incarnation, unsigned workers,
                   Topology topology, std::unique_ptr<EventLoop> loop, Fd listener)
    : settings_(settings),
      incarnation_(incarnation),
      loop_(std::move(loop)),
      proxy_(std::make_shared<SlowPathProxy>(*this, loop_->inbox())),
      address_(advertised_address(settings.advertise, SocketAddress::local_of(listener))),
      port_(SocketAddress::local_of(listener).port()),
      registry_(std::make_shared<Registry>(settings.gpu_memory, settings.gpu_mapping,
                                           gpu_addresses(topology))),
      path_cache_(*loop_, settings.paths),
      rails_(settings, std::move(topology),
             {.loop = *loop_,
              .discovery_address = SocketAddress::local_of(listener),
              .connect_timeout = settings.discovery.connect_timeout,
              .admit = [this](pmd::Rail& rail,
                              Bytes ticket) { return connections_.admit(rail, ticket); },
              .workers = workers},
             {.send_note =
                  [this](std::uint64_t key, Bytes note) {
                    if (Peer* const peer = discovery_.find(key)) {
                      peer->send_note(note);
                    }
                  },
              .path_records = path_cache_.directory().get()},
             {.on_stream =
                  [this](Fd socket, std::string origin) {
                    discovery_.accept_stream(std::move(socket), std::move(origin));
                  }},
             [this] {
               proxy_->table().set_efa_prefixes(rails_.efa_prefixes());
               discovery_.announce_node_info();
               connections_.on_rails_changed();
               hotplug_.on_rails_changed();
             }),
      discovery_(*loop_, settings.discovery, proxy_->table(), std::move(listener),
                 {[this](const pmd::Route& route) { return node_info(route); },
                  [this](Peer& peer, ControlType type, std::uint32_t session) {
                    connections_.on_signal(peer, type, session);
                  },
                  [this](Peer& peer, const Error& reason) { connections_.on_lost(peer, reason); },
                  [this](std::string_view magic, Fd socket) {
                    return rails_.adopt(magic, std::move(socket));
                  },
                  [this](Peer& peer) { connections_.on_node_info(peer); },
                  [this](Peer& peer) { connections_.on_silence(peer); },
                  [this](const Nid& peer, Function<void(Result<Fd>)> on_done) {
                    return rails_.open_stream(peer, std::move(on_done));
                  },
                  [this](Peer& peer, Bytes note) { rails_.on_note(key_of(peer), note); },
                  [this](Peer& peer) { return connections_.lane_evidence(peer); }}),
      connections_({*loop_, settings, rails_, discovery_, proxy_->table(), workers_}),
      rail_manager_({*loop_, settings, rails_, connections_, registry_}),
      hotplug_({*loop_, settings, rails_, connections_, registry_}, rail_manager_),
      revoker_(*loop_, settings.session.fence_timeout) {}

Status SlowPath::start(std::vector<std::shared_ptr<WorkerCore>> workers, const CpuSet& cpus) {
  workers_ = std::move(workers);
  for (const auto& worker : workers_) {
    rails_.warn_if_far(*worker->host());
  }
  auto thread = start_thread("railyard-slow", cpus, [this] {
    while (!stopping_) {
      loop_->run_once(std::chrono::minutes(1));
    }
  });
  if (!thread) {
    return thread.error();
  }
  thread_ = std::move(*thread);
  telemetry_.emplace(settings_.name, [proxy = proxy_] {
    return proxy->ask<NodeStatus>([](SlowPath& slow) { return slow.status(); });
  });
  return {};
}

SlowPath::~SlowPath() {
  if (thread_.joinable()) {
    proxy_->post([](SlowPath& self) { self.stopping_ = true; });
    thread_.join();
  }
  proxy_->table().close();
  loop_->inbox()->close();
}

NodeInfo SlowPath::node_info(const pmd::Route& route) {
  NodeInfo node_info{.incarnation = incarnation_,
                     .versions = settings_.discovery.versions,
                     .workers = static_cast<std::uint16_t>(workers_.size()),
                     .checksums = settings_.checksums,
                     .allows_clear = !settings_.encrypt,
                     .max_message_size = settings_.session.max_message_size,
                     .name = settings_.name,
                     .address = address_};
  for (const LocalRail* const rail : rails_.visible(route)) {
    node_info.rails.push_back(rail->describe());
  }
  return node_info;
}

Config SlowPath::config() {
  const BoundPorts ports{port_, metrics_ ? metrics_->address().port() : std::uint16_t{0}};
  return running_config(settings_, ports, rails_, path_cache_.settings());
}

NodeStatus SlowPath::status() {
  NodeStatus status{.name = settings_.name,
                    .address = address_,
                    .incarnation = incarnation_,
                    .huge_pages = rte_eal_has_hugepages() != 0,
                    .discoveries = discovery_.pings(),
                    .refused_connections = discovery_.refusals(),
                    .rails = {},
                    .peers = {},
                    .workers = {}};
  for (const auto& [id, rail] : rails_.all()) {
    status.rails.push_back(RailSet::status_of(rail, connections_.health_of(rail)));
  }
  status.peers = connections_.status_of_peers();
  for (const auto& worker : workers_) {
    status.workers.push_back(worker->status());
  }
  if (!workers_.empty()) {
    workers_.front()->host()->memory().census.read(status);
  }
  for (const auto& use : registry_->gpus_in_use()) {
    status.gpus.push_back(status_of(*use, rails_));
  }
  status.lanes = connections_.status_of_lanes();
  status.metrics = metrics_ ? metrics_->address().to_string() : "";
  status.uptime_ns = static_cast<std::uint64_t>((Clock::now() - started_).count());
  return status;
}

}  // namespace railyard
