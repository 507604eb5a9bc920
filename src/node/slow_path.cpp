#include "node/slow_path.hpp"

#include <algorithm>

#include <rte_eal.h>

#include "base/errors.hpp"
#include "lcore/thread.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

std::string advertised_address(const Settings& settings, const SocketAddress& bound) {
  if (const auto& given = settings.advertise) {
    return Endpoint{given->host, given->port != 0 ? given->port : bound.port()}.to_string();
  }
  if (!bound.is_wildcard()) {
    return bound.to_string();
  }
  for (const Interface& interface : list_interfaces()) {
    const bool served = bound.family() == AF_INET6 || interface.address.family() == AF_INET;
    if (served && !interface.address.is_loopback()) {
      return interface.address.with_port(bound.port()).to_string();
    }
  }
  return Endpoint{"127.0.0.1", bound.port()}.to_string();
}

}  // namespace

SlowPathLink::SlowPathLink(SlowPath& slow_path, std::shared_ptr<Inbox> inbox)
    : slow_path_(slow_path),
      inbox_(std::move(inbox)),
      table_([this](std::shared_ptr<PeerEntry> entry) {
        post([entry = std::move(entry)](SlowPath& slow) { slow.discovery().ping(entry); });
      }) {}

void SlowPathLink::post(Function<void(SlowPath&)> task) {
  inbox_->post([&slow_path = slow_path_, task = std::move(task)] { task(slow_path); });
}

void SlowPathLink::connect(SessionRef session, const Endpoint& endpoint,
                           std::optional<unsigned> peer_worker) {
  table_.look_up(
      endpoint, PeerTable::Age::any,
      [this, session = std::move(session), peer_worker](const std::shared_ptr<PeerEntry>& entry,
                                                        const Status& found) {
        if (!found) {
          session->on_worker([found](SessionCore& core) { core.on_peer_gone(found.error()); });
          return;
        }
        post([session, entry, peer_worker](SlowPath& slow) {
          slow.switchboard().connect(session, entry, peer_worker);
        });
      });
}

void SlowPathLink::reopen(SessionRef session) {
  post([session = std::move(session)](SlowPath& slow) { slow.switchboard().reopen(*session); });
}

void SlowPathLink::forget(SessionRef session, bool tell_peer) {
  post([session = std::move(session), tell_peer](SlowPath& slow) {
    slow.switchboard().forget(*session, tell_peer);
  });
}

Result<std::unique_ptr<SlowPath>> SlowPath::create(const Settings& settings,
                                                   std::uint64_t incarnation) {
  const auto addresses = resolve(settings.listen.host, settings.listen.port);
  auto listener = addresses ? listen_tcp(addresses->front()) : Result<Fd>(addresses.error());
  if (!listener) {
    return listener.error();
  }
  auto loop = EventLoop::create();
  if (!loop) {
    return loop.error();
  }
  auto self =
      std::make_unique<SlowPath>(settings, incarnation, std::move(*loop), std::move(*listener));
  auto control = ControlSocket::open(*self->loop_, settings.name,
                                     [&slow = *self] { return to_json(slow.status()); });
  if (!control) {
    return control.error();
  }
  self->control_socket_ = std::move(*control);
  if (const Status opened = self->rails_.open(); !opened) {
    return opened.error();
  }
  return self;
}

SlowPath::SlowPath(const Settings& settings, std::uint64_t incarnation,
                   std::unique_ptr<EventLoop> loop, Fd listener)
    : settings_(settings),
      incarnation_(incarnation),
      loop_(std::move(loop)),
      link_(std::make_shared<SlowPathLink>(*this, loop_->inbox())),
      address_(advertised_address(settings, SocketAddress::local_of(listener))),
      rails_(settings,
             {*loop_, SocketAddress::local_of(listener), settings.discovery.connect_timeout,
              [this](pmd::Rail& rail, Bytes ticket) { return switchboard_.admit(rail, ticket); }}),
      discovery_(*loop_, settings.discovery, link_->table(), std::move(listener),
                 {[this](const pmd::Route& route) { return card(route); },
                  [this](Peer& peer, ControlType type, std::uint32_t session) {
                    switchboard_.on_signal(peer, type, session);
                  },
                  [this](Peer& peer, const Error& reason) { switchboard_.on_lost(peer, reason); },
                  [this](std::string_view magic, Fd socket) {
                    return rails_.adopt(magic, std::move(socket));
                  }}),
      switchboard_({*loop_, settings, rails_, discovery_, link_->table(), workers_}),
      revoker_(*loop_, settings.session.fence_timeout) {}

Status SlowPath::start(std::vector<std::shared_ptr<WorkerCore>> workers, const CpuSet& cpus) {
  workers_ = std::move(workers);
  auto thread = start_thread("railyard-slow", cpus, [this] {
    while (!stopping_) {
      loop_->run_once(std::chrono::minutes(1));
    }
  });
  if (!thread) {
    return thread.error();
  }
  thread_ = std::move(*thread);
  return {};
}

SlowPath::~SlowPath() {
  if (thread_.joinable()) {
    link_->post([](SlowPath& self) { self.stopping_ = true; });
    thread_.join();
  }
  link_->table().close();
  loop_->inbox()->close();
}

NodeCard SlowPath::card(const pmd::Route& route) {
  NodeCard card{.incarnation = incarnation_,
                .versions = settings_.discovery.versions,
                .workers = static_cast<std::uint16_t>(workers_.size()),
                .checksums = settings_.checksums,
                .max_message_size = settings_.session.max_message_size,
                .name = settings_.name,
                .address = address_};
  for (const unsigned index : rails_.visible(route)) {
    card.rails.push_back(rails_.at(index).describe());
  }
  return card;
}

NodeStatus SlowPath::status() const {
  NodeStatus status{.name = settings_.name,
                    .address = address_,
                    .incarnation = incarnation_,
                    .huge_pages = rte_eal_has_hugepages() != 0,
                    .discoveries = discovery_.pings(),
                    .refused_connections = discovery_.refusals(),
                    .rails = rails_.status(),
                    .peers = {},
                    .workers = {}};
  for (const auto& [key, peer] : discovery_.peers()) {
    status.peers.push_back({peer->address(), peer->card().name, peer->card().incarnation,
                            static_cast<unsigned>(switchboard_.sessions_with(*peer))});
  }
  std::ranges::sort(status.peers, {}, &NodeStatus::Peer::address);
  for (const auto& worker : workers_) {
    status.workers.push_back(worker->status());
  }
  return status;
}

}  // namespace railyard
