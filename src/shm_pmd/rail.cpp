#include "shm_pmd/rail.hpp"

#include "base/text.hpp"
#include "pmd/socket_acceptor.hpp"
#include "shm_pmd/carrier.hpp"
#include "slowpath/listener.hpp"

namespace railyard::shm {
namespace {

class Rail final : public pmd::Rail {
 public:
  Rail(pmd::RailContext& context, Net net, Address address, Fd socket, bool attach)
      : net_(net),
        address_(std::move(address)),
        attach_(attach),
        handshakes_(*this, context),
        acceptor_(
            context, [this](Fd& caller, Buffer&) { return accept(handshakes_, caller, attach_); },
            [](const Fd& caller, Bytes refusal) { return send_packet(caller, refusal); }),
        listener_(context.loop, std::move(socket),
                  [this](Fd fd) { acceptor_.add(std::move(fd)); }) {}

  [[nodiscard]] pmd::RailInfo describe() const override {
    return {.nid = {"0", net_}, .up = true, .metadata = address_.encode()};
  }
  [[nodiscard]] std::string device() const override { return "memory"; }

  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& route) const override {
    const auto address = Address::decode(peer.metadata);
    if (!address) {
      return std::nullopt;
    }
    const bool found_here =
        route.is_tcp() && (route.remote.is_loopback() || route.remote.same_host(route.local));
    const bool here = address->place.empty() || address_.place.empty()
                          ? found_here
                          : address->place == address_.place;
    return here ? std::optional(0U) : std::nullopt;
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& /*spec*/) override {
    return Port::open();
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override {
    return handshakes_.connect(port, route, ticket, std::move(on_done), [&](pmd::Request& request) {
      const auto address = Address::decode(peer.metadata);
      return address ? add_carrier(request, *address, attach_)
                     : fail(Errc::protocol, "the peer's description of its shm rail is malformed");
    });
  }

 private:
  Net net_;
  Address address_;
  bool attach_;
  pmd::Handshakes handshakes_;
  pmd::SocketAcceptor acceptor_;
  Listener listener_;
};

/// Checks `spec`, and says whether to use cross-memory attach.
Result<bool> attach_setting(const RailSpec& spec) {
  if (!spec.device.empty()) {
    return fail(Errc::bad_config,
                "shared memory has no device {}; write shm, or shm(;attach=off) for a setting",
                quote(spec.device));
  }
  if (const Status known = spec.allow_only({"attach"}); !known) {
    return known.error();
  }
  const auto setting = spec.settings.find("attach");
  if (setting == spec.settings.end()) {
    return true;
  }
  const auto attach = parse_switch(setting->second);
  if (!attach) {
    return fail(Errc::bad_config, "attach on {}: {}", spec.net.to_string(),
                attach.error().detail());
  }
  return *attach;
}

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  const auto attach = attach_setting(spec);
  if (!attach) {
    return attach.error();
  }
  Address address = Address::generate();
  auto socket = listen_local(address.socket_name(), SOCK_SEQPACKET);
  if (!socket) {
    return socket.error();
  }
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  rails.push_back(
      std::make_unique<Rail>(context, spec.net, std::move(address), std::move(*socket), *attach));
  return rails;
}

}  // namespace railyard::shm
