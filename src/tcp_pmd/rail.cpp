#include "tcp_pmd/rail.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "pmd/socket_acceptor.hpp"
#include "slowpath/link_watch.hpp"
#include "slowpath/listener.hpp"
#include "tcp_pmd/carrier.hpp"
#include "tcp_pmd/contact.hpp"
#include "tcp_pmd/lane_count.hpp"
#include "tcp_pmd/port.hpp"
#include "tcp_pmd/shared_subnet.hpp"

namespace railyard::tcp {
namespace {

class Rail final : public pmd::Rail, public LinkWatch::Observer {
 public:
  /// `listening` has the sockets of the rail's own ports.
  Rail(pmd::RailContext& context, Net net, Interface interface, Contact contact,
       std::vector<Fd> listening = {})
      : context_(context),
        nid_{interface.address.host(), net},
        interface_(std::move(interface)),
        contact_(contact),
        links_(LinkWatch::share(context.loop, context.state<std::weak_ptr<LinkWatch>>())),
        lanes_(lanes_for(link_info_of(interface_))),
        handshakes_(*this, context),
        acceptor_(
            context, [this](Fd& socket, Buffer& received) { return answer(socket, received); },
            send_message) {
    // An address that seems to have no link, yet carried discovery, is not worth watching.
    if (links_->follows() && (has_link() || !is_default())) {
      up_ = has_link();
      links_->add(*this);
    }
    for (Fd& socket : listening) {
      listeners_.emplace_back(context.loop, std::move(socket),
                              [this](Fd accepted) { adopt(std::move(accepted)); });
    }
  }

  [[nodiscard]] pmd::RailInfo describe() const override {
    return {.nid = nid_, .up = up_, .metadata = contact_.encode(), .lanes = lanes_};
  }

  [[nodiscard]] std::string device() const override { return interface_.name; }
  [[nodiscard]] bool is_defunct() const override { return defunct_; }

  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override {
    const auto destinations = destinations_of(peer, route, interface_, links_->interfaces());
    return destinations.empty()
               ? std::nullopt
               : distance_between(interface_, destinations.front(), route, links_->interfaces());
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    return Port::open();
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override {
    return handshakes_.connect(port, route, ticket, std::move(on_done), [&](pmd::Request& request) {
      auto ways = ways_to(peer, route);
      return ways ? add_carrier(request, std::move(*ways)) : ways.error();
    });
  }

  void adopt(Fd socket) { acceptor_.add(std::move(socket)); }

 private:
  std::optional<Status> answer(Fd& socket, Buffer& received) {
    const auto ticket = receive_ticket(socket, SocketAddress::remote_of(socket), received);
    if (!ticket) {
      return std::nullopt;
    }
    const Status pinned = *ticket ? pin_accepted(socket) : ticket->error();
    return pinned ? accept(handshakes_, socket, **ticket) : pinned;
  }

  [[nodiscard]] bool is_default() const { return contact_.kind == Contact::Kind::as_discovered; }

  /// Finds one of the node's TCP rails that `--net` asked for, by its interface.
  [[nodiscard]] const Interface* find_named_rail(
      const Function<bool(const Interface&)>& matches) const {
    for (const LinkWatch::Observer& observer : links_->observers()) {
      const auto* const rail = dynamic_cast<const Rail*>(&observer);
      if (rail != nullptr && !rail->is_default() && matches(rail->interface_)) {
        return &rail->interface_;
      }
    }
    return nullptr;
  }

  [[nodiscard]] bool is_rail(unsigned index) const {
    return find_named_rail([index](const Interface& one) { return one.index == index; }) != nullptr;
  }

  /// A pinned connection depends on the neighbours' ARP caches, so it has to be worth that.
  [[nodiscard]] Result<bool> should_pin(const Interface& own, const SocketAddress& peer) const {
    const auto pin = pinning_for(own, peer, links_->interfaces());
    if (!pin) {
      return pin.error();
    }
    return *pin == Pin::needed ||
           (*pin == Pin::optional &&
            std::ranges::any_of(siblings_of(own, links_->interfaces()),
                                [this](const Interface& other) { return is_rail(other.index); }));
  }

  Result<std::vector<Dialler::Way>> ways_to(const pmd::RailInfo& peer, const pmd::Route& route) {
    std::vector<Dialler::Way> ways;
    for (const SocketAddress& to : destinations_of(peer, route, interface_, links_->interfaces())) {
      if (auto way = way_to(to)) {
        ways.push_back(*way);
      } else if (ways.empty()) {
        return way.error();
      }
    }
    if (ways.empty()) {
      return fail(Errc::unreachable,
                  "the peer's rail {} takes no connections from here; name its interface in the "
                  "peer's --net",
                  printable(peer.nid.to_string()));
    }
    return ways;
  }

  Result<Dialler::Way> way_to(const SocketAddress& to) {
    // A default rail goes where the kernel likes, unless discovery had to go by a sibling.
    if (is_default() &&
        (siblings_of(interface_, links_->interfaces()).empty() ||
         interface_.has(next_hop(to).value_or(NextHop{.source = interface_.address}).source))) {
      return Dialler::Way{to};
    }
    const auto pinned = should_pin(interface_, to);
    if (!pinned) {
      // A second lane by the same interface would only pass for redundancy.
      if (is_rail(next_hop(to, interface_.address).value_or(NextHop()).interface)) {
        return pinned.error();
      }
      if (!std::exchange(warned_of_detour_, true)) {
        log(LogLevel::warning, "rail {} goes by another interface: {}", nid_.to_string(),
            pinned.error().detail());
      }
    }
    if (!pinned.value_or(false)) {
      return Dialler::Way{to, interface_.address};
    }
    announce_address(interface_, links_->interfaces());
    return Dialler::Way{to, interface_.address, interface_.index};
  }

  /// Keeps a connection to the interface of the rail that it was made to, which need not be this.
  [[nodiscard]] Status pin_accepted(const Fd& socket) const {
    const SocketAddress local = SocketAddress::local_of(socket);
    const SocketAddress remote = SocketAddress::remote_of(socket);
    const std::span all = links_->interfaces();
    const Interface* const meant =
        find_named_rail([&local](const Interface& one) { return one.address.same_host(local); });
    const auto siblings = meant != nullptr ? siblings_of(*meant, all) : std::vector<Interface>();
    if (siblings.empty() || is_own_address(remote, all)) {
      return {};
    }
    const auto pinned = should_pin(*meant, remote);
    const unsigned arrival = arrival_interface(socket);
    if (arrival == meant->index && pinned.value_or(false)) {
      pin_to_interface(socket, arrival);
    }
    const auto sibling = std::ranges::find(siblings, arrival, &Interface::index);
    if (sibling == siblings.end()) {
      return {};
    }
    if (!pinned && filters_strictly(*meant)) {
      return is_rail(arrival) ? fail(Errc::unreachable, "at the peer, {}", pinned.error().detail())
                              : Status();
    }
    announce_address(*meant, all);
    return is_rail(arrival)
               ? fail(
                     wrong_interface,
                     "at the peer, what is sent to {0} arrives on {1}, which shares its subnet; "
                     "check the link of {0}, and run `sysctl net.ipv4.conf.all.arp_ignore=1` there",
                     meant->name, sibling->name)
               : Status();
  }

  [[nodiscard]] bool has_link() const {
    return std::ranges::any_of(links_->interfaces(), [this](const Interface& interface) {
      return interface.running && interface.has(interface_.address);
    });
  }

  /// Whether the interface has been renumbered, or made anew. An address that is only away may
  /// come back.
  [[nodiscard]] bool has_successor() const {
    const SocketAddress& address = interface_.address;
    const auto is_ours = [&](const Interface& one) {
      return one.index == interface_.index && one.has(address);
    };
    const auto succeeds = [&](const Interface& one) {
      return one.has(address) ||
             (one.name == interface_.name && one.address.family() == address.family() &&
              one.address.is_link_local() == address.is_link_local());
    };
    return std::ranges::none_of(links_->interfaces(), is_ours) &&
           std::ranges::any_of(links_->interfaces(), succeeds);
  }

  void on_links_changed() override {
    const auto before = std::tuple(up_, defunct_, lanes_);
    up_ = has_link();
    defunct_ = defunct_ || (!is_default() && has_successor());
    lanes_ = up_ ? lanes_for(link_info_of(interface_)) : lanes_;  // A dead link has no speed.
    if (std::tuple(up_, defunct_, lanes_) != before && context_.on_change) {
      context_.on_change();
    }
  }

  pmd::RailContext& context_;
  Nid nid_;
  Interface interface_;
  Contact contact_;
  std::shared_ptr<LinkWatch> links_;
  unsigned lanes_;
  bool up_ = true;
  bool defunct_ = false;
  bool warned_of_detour_ = false;
  pmd::Handshakes handshakes_;
  pmd::SocketAcceptor acceptor_;
  std::list<Listener> listeners_;
};

std::vector<Interface> all_interfaces() {
  return list_all_interfaces().value_or(std::vector<Interface>());
}

std::optional<Interface> interface_with(const SocketAddress& address) {
  for (Interface interface : all_interfaces()) {
    if (interface.has(address)) {
      interface.address = address.with_zone(interface.index);
      return interface;
    }
  }
  return std::nullopt;
}

/// Each interface once, with its first address.
std::vector<Interface> each_once(const std::vector<Interface>& interfaces) {
  std::vector<Interface> distinct;
  for (const Interface& interface : interfaces) {
    if (std::ranges::count(distinct, interface.name, &Interface::name) == 0) {
      distinct.push_back(interface);
    }
  }
  return distinct;
}

/// The interfaces that are up, but not those that lead only to this host's own guests, unless the
/// node listens there or has nothing else.
std::vector<Interface> outward_interfaces(const SocketAddress& discovery) {
  std::vector<Interface> chosen = list_interfaces();
  if (const auto listened = discovery.is_link_local() ? interface_with(discovery) : std::nullopt) {
    chosen.push_back(*listened);
  }
  const bool has_better = std::ranges::any_of(chosen, [](const Interface& interface) {
    return !serves_guests(interface) && !interface.address.is_loopback();
  });
  std::erase_if(chosen, [&](const Interface& interface) {
    return has_better && serves_guests(interface) && !interface.has(discovery);
  });
  return each_once(chosen);
}

Result<std::vector<Interface>> choose_interfaces(const RailSpec& spec,
                                                 const SocketAddress& discovery) {
  if (spec.device.empty()) {
    std::vector<Interface> chosen = outward_interfaces(discovery);
    std::erase_if(chosen, [&](const Interface& one) { return spec.except.contains(one.name); });
    return chosen;
  }
  if (const auto address = SocketAddress::parse(spec.device)) {
    if (const auto interface = interface_with(*address)) {
      return std::vector{*interface};
    }
  }
  std::vector<std::string> known;
  for (const Interface& interface : each_once(all_interfaces())) {
    if (interface.name == spec.device) {
      // An interface often has two link-local addresses, of which the operator knows one.
      const bool is_listened =
          interface.address.is_link_local() && discovery.zone() == interface.index;
      return std::vector{is_listened ? interface_with(discovery).value_or(interface) : interface};
    }
    known.push_back(fmt::format("{} ({})", interface.name, interface.address.host()));
  }
  return fail(Errc::no_device,
              "{}: {} is not an interface that has an address, nor an address of one; {}",
              spec.net.to_string(), quote(spec.device),
              known.empty() ? "give one an address" : "use one of " + join(known));
}

/// A listener on `::` takes both families.
bool covers(const SocketAddress& listener, const SocketAddress& address) {
  return listener.is_wildcard() ? listener.family() == AF_INET6 || address.family() == AF_INET
                                : listener.same_host(address);
}

Result<std::unique_ptr<pmd::Rail>> open_rail(const RailSpec& spec, const Interface& interface,
                                             std::uint16_t port, pmd::RailContext& context) {
  const SocketAddress& discovery = context.discovery_address;
  const bool shares_port =
      covers(discovery, interface.address) && (port == 0 || port == discovery.port());
  // A node that listens on loopback opens a port to the outside only where it is told to.
  if (!shares_port && spec.device.empty() && discovery.is_loopback() &&
      !interface.address.is_loopback()) {
    return std::make_unique<Rail>(context, spec.net, interface, Contact());
  }
  Contact contact{Contact::Kind::discovery_port, discovery.port()};
  std::vector<Fd> listening;
  if (!shares_port) {
    auto socket = listen_tcp(interface.address.with_port(port));
    if (!socket) {
      return fail(socket.error().code(), "{}({}): {}", spec.net.to_string(), interface.name,
                  socket.error().detail());
    }
    contact = {Contact::Kind::own_port, SocketAddress::local_of(*socket).port()};
    listening.push_back(std::move(*socket));
  }
  // The usual port answers by whichever sibling the routes favour, which may be the one that is
  // cut.
  if (!siblings_of(interface, all_interfaces()).empty()) {
    if (auto socket = listen_tcp(interface.address.with_port(0), interface.index)) {
      contact.pinned_port = SocketAddress::local_of(*socket).port();
      listening.push_back(std::move(*socket));
    }
  }
  return std::make_unique<Rail>(context, spec.net, interface, contact, std::move(listening));
}

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  if (const Status settings = spec.allow_only({"port"}); !settings) {
    return settings.error();
  }
  const auto port = spec.number("port", 0, 0, UINT16_MAX);
  if (!port) {
    return port.error();
  }
  const auto interfaces = choose_interfaces(spec, context.discovery_address);
  if (!interfaces) {
    return interfaces.error();
  }
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  for (const Interface& interface : *interfaces) {
    auto rail = open_rail(spec, interface, static_cast<std::uint16_t>(*port), context);
    if (!rail) {
      return rail.error();
    }
    rails.push_back(std::move(*rail));
  }
  return rails;
}

std::unique_ptr<pmd::Rail> open_default_rail(const SocketAddress& local,
                                             pmd::RailContext& context) {
  const Interface unlisted{.name = local.host(),
                           .address = local,
                           .prefix_length = static_cast<unsigned>(local.host_bytes().size() * 8),
                           .index = local.zone()};
  return std::make_unique<Rail>(
      context, Net{NetType::tcp, 0}, interface_with(local).value_or(unlisted),
      Contact{Contact::Kind::as_discovered, context.discovery_address.port()});
}

void adopt(pmd::Rail& rail, Fd socket) { static_cast<Rail&>(rail).adopt(std::move(socket)); }

}  // namespace railyard::tcp
