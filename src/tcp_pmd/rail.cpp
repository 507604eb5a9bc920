#include "tcp_pmd/rail.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "slowpath/listener.hpp"
#include "tcp_pmd/contact.hpp"
#include "tcp_pmd/handshake.hpp"
#include "tcp_pmd/port.hpp"

namespace railyard::tcp {
namespace {

/// All of 127.0.0.0/8 is the loopback interface's, though it lists one address.
bool has_address(const Interface& interface, const SocketAddress& address) {
  return interface.address.same_host(address) ||
         (interface.address.is_loopback() &&
          interface.address.same_subnet(address, interface.prefix_length));
}

class Rail final : public pmd::Rail, LinkWatch::Observer {
 public:
  /// `listening` is the rail's socket, if it has a port of its own.
  Rail(pmd::RailContext& context, Net net, Interface interface, Contact contact, Fd listening = {})
      : context_(context),
        net_(net),
        interface_(std::move(interface)),
        contact_(contact),
        links_(LinkWatch::share(context.loop, context.link_watch)),
        acceptor_(*this, context) {
    // An address that seems to have no link, yet carried discovery, is not worth watching.
    if (links_->follows() && (has_link() || contact.kind != Contact::Kind::as_discovered)) {
      up_ = has_link();
      links_->add(*this);
    }
    if (listening) {
      listener_.emplace(context.loop, std::move(listening),
                        [this](Fd socket) { accept(std::move(socket)); });
    }
  }

  [[nodiscard]] pmd::RailInfo describe() const override {
    return {.nid = {interface_.address.host(), net_}, .up = up_, .metadata = contact_.encode()};
  }

  [[nodiscard]] std::string device() const override { return interface_.name; }

  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override {
    const auto destination = destination_of(peer, route);
    return destination ? distance_between(interface_, *destination, route, links_->interfaces())
                       : std::nullopt;
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    return Port::open();
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& /*port*/,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket, Connector::Callback on_done) override {
    const auto destination = destination_of(peer, route);
    if (!destination) {
      return std::make_unique<Connector>(
          context_.loop,
          fail(Errc::unreachable,
               "the peer's rail {} takes no connections; name its interface in the peer's --net",
               printable(peer.nid.to_string())),
          std::move(on_done));
    }
    const bool binds = contact_.kind != Contact::Kind::as_discovered;
    return std::make_unique<Connector>(context_.loop, *destination,
                                       binds ? std::optional(interface_.address) : std::nullopt,
                                       ticket, std::move(on_done));
  }

  void accept(Fd socket) { acceptor_.add(std::move(socket)); }

 private:
  [[nodiscard]] bool has_link() const {
    return std::ranges::any_of(links_->interfaces(), [this](const Interface& interface) {
      return interface.running && has_address(interface, interface_.address);
    });
  }

  void on_links_changed() override {
    if (up_ != has_link()) {
      up_ = !up_;
      if (context_.on_change) {
        context_.on_change();
      }
    }
  }

  pmd::RailContext& context_;
  Net net_;
  Interface interface_;
  Contact contact_;
  std::shared_ptr<LinkWatch> links_;
  bool up_ = true;
  Acceptor acceptor_;
  std::optional<Listener> listener_;
};

std::vector<Interface> all_interfaces() {
  return list_all_interfaces().value_or(std::vector<Interface>());
}

std::optional<Interface> interface_with(const SocketAddress& address) {
  for (const Interface& interface : all_interfaces()) {
    if (has_address(interface, address)) {
      return Interface{interface.name, address, interface.prefix_length};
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

Result<std::vector<Interface>> choose_interfaces(const RailSpec& spec) {
  if (spec.device.empty()) {
    return each_once(list_interfaces());
  }
  if (const auto address = SocketAddress::parse(spec.device)) {
    if (const auto interface = interface_with(*address)) {
      return std::vector{*interface};
    }
  }
  std::vector<std::string> known;
  for (const Interface& interface : each_once(all_interfaces())) {
    if (interface.name == spec.device) {
      return std::vector{interface};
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
  if (covers(discovery, interface.address) && (port == 0 || port == discovery.port())) {
    return std::make_unique<Rail>(context, spec.net, interface,
                                  Contact{Contact::Kind::discovery_port, discovery.port()});
  }
  // A node that listens on loopback opens a port to the outside only where it is told to.
  if (spec.device.empty() && discovery.is_loopback() && !interface.address.is_loopback()) {
    return std::make_unique<Rail>(context, spec.net, interface, Contact());
  }
  auto listening = listen_tcp(interface.address.with_port(port));
  if (!listening) {
    return fail(listening.error().code(), "{}({}): {}", spec.net.to_string(), interface.name,
                listening.error().detail());
  }
  const Contact contact{Contact::Kind::own_port, SocketAddress::local_of(*listening).port()};
  return std::make_unique<Rail>(context, spec.net, interface, contact, std::move(*listening));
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
  const auto interfaces = choose_interfaces(spec);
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
  const Interface unlisted{local.host(), local,
                           static_cast<unsigned>(local.host_bytes().size() * 8)};
  return std::make_unique<Rail>(context, Net{NetType::tcp, 0},
                                interface_with(local).value_or(unlisted),
                                Contact{Contact::Kind::as_discovered});
}

void adopt(pmd::Rail& rail, Fd socket) { static_cast<Rail&>(rail).accept(std::move(socket)); }

}  // namespace railyard::tcp
