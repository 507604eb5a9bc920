#include "base/nid.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t longest_host_name = 253;
constexpr std::size_t longest_interface_name = 15;

std::string_view without_brackets(std::string_view text) {
  return text.size() >= 2 && text.front() == '[' && text.back() == ']'
             ? text.substr(1, text.size() - 2)
             : text;
}

/// Returns a numeric address in canonical form. Its zone is not looked up, since it may be another
/// host's, or that of an interface which is yet to come.
std::optional<std::string> canonical_address(std::string_view text) {
  text = without_brackets(text);
  const std::string_view zone = text.substr(std::min(text.find('%'), text.size()));
  const auto address = SocketAddress::parse(text.substr(0, text.size() - zone.size()));
  const auto allowed = [](char letter) {
    return letter > ' ' && letter <= '~' &&
           std::string_view("%/:@[]").find(letter) == std::string_view::npos;
  };
  const bool is_zone = zone.size() > 1 && zone.size() <= 1 + longest_interface_name &&
                       std::ranges::all_of(zone.substr(1), allowed);
  if (!address || !(zone.empty() || (is_zone && address->is_link_local()))) {
    return std::nullopt;
  }
  return address->host().append(zone);
}

bool is_host_name(std::string_view text) {
  const auto allowed = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '.' ||
           letter == '-' || letter == '_';
  };
  // The resolver would read "10.0.5" as 10.0.0.5.
  const bool numeric = text.find_first_not_of("0123456789.") == std::string_view::npos;
  return !numeric && text.size() <= longest_host_name && std::ranges::all_of(text, allowed);
}

Result<std::uint16_t> parse_port(std::string_view whole, std::string_view digits) {
  const auto port = parse_number(digits, 0, UINT16_MAX);
  if (!port) {
    return fail(Errc::bad_config, "bad port in {}: {}", quote(whole), port.error().detail());
  }
  return static_cast<std::uint16_t>(*port);
}

Result<Endpoint> endpoint_of_nid(std::string_view text) {
  const std::size_t colon = text.find(':', text.find('@'));
  const auto nid = Nid::parse(text.substr(0, colon));
  if (!nid) {
    return nid.error();
  }
  const auto port = colon == std::string_view::npos ? Result<std::uint16_t>(default_port)
                                                    : parse_port(text, text.substr(colon + 1));
  if (!port) {
    return port.error();
  }
  if (nid->is_large_efa() && colon != std::string_view::npos) {
    return fail(Errc::bad_config, "bad NID {}: a large one names its node already; remove the port",
                quote(text));
  }
  if (nid->net.type == NetType::o2ib && nid->address.starts_with("fe80:")) {
    return fail(Errc::bad_config, "{} is a port with no IP address; use the peer's host address",
                quote(text));
  }
  if (nid->net.traits().on_eal_port) {
    return fail(Errc::bad_config,
                "{} is on a DPDK port, which takes no TCP connection; use the peer's host address",
                quote(text));
  }
  if (nid->net.type == NetType::efa) {
    return Endpoint{"", *port, *nid};
  }
  return Endpoint{nid->net.traits().same_host ? "127.0.0.1" : nid->address, *port};
}

}  // namespace

Result<Net> Net::parse(std::string_view text) {
  const std::string name = lower_case(trim(text));
  const std::size_t digits = name.find_last_not_of("0123456789") + 1;
  const std::string stem = name.substr(0, digits);
  const auto* const kind = std::ranges::find(net_kinds, stem, &NetTraits::name);
  const auto number = digits == name.size() ? Result<std::uint64_t>(0U)
                                            : parse_number(name.substr(digits), 0, UINT16_MAX);
  if (kind == net_kinds.end() || !number) {
    std::array<std::string_view, net_kinds.size()> names;
    std::ranges::transform(net_kinds, names.begin(), &NetTraits::name);
    return fail(Errc::bad_config,
                "{} is not a net; use one of {}, with an optional number up to 65535{}",
                quote(text), fmt::join(names, ", "),
                kind == net_kinds.end() ? did_you_mean(stem, names) : "");
  }
  return Net{kind->type, static_cast<std::uint16_t>(*number)};
}

std::string Net::to_string() const {
  return number == 0 ? std::string(traits().name) : fmt::format("{}{}", traits().name, number);
}

Result<Nid> Nid::parse(std::string_view text) {
  const std::size_t at = text.find('@');
  if (at == std::string_view::npos) {
    return fail(Errc::bad_config, "bad NID {}: it has no '@'; write it like 10.0.0.5@tcp",
                quote(text));
  }
  const auto net = Net::parse(text.substr(at + 1));
  if (!net) {
    return fail(Errc::bad_config, "bad NID {}: {}", quote(text), net.error().detail());
  }
  const std::string_view address = without_brackets(trim(text.substr(0, at)));
  if (net->traits().same_host) {
    if (address != "0") {
      return fail(Errc::bad_config, "bad NID {}: shared memory is always 0@shm", quote(text));
    }
    return Nid{"0", *net};
  }
  const auto numeric = canonical_address(address);
  if (!numeric || (!net->traits().on_interface && numeric->find('%') != std::string::npos)) {
    return fail(Errc::bad_config,
                "bad NID {}: {} is not an IP address; write it like 10.0.0.5@{}, or give the host "
                "name alone",
                quote(text), quote(address), net->to_string());
  }
  return Nid{*numeric, *net};
}

std::string Nid::to_string() const { return fmt::format("{}@{}", address, net.to_string()); }

Result<Endpoint> Endpoint::parse(std::string_view text, std::uint16_t port_if_absent) {
  text = trim(text);
  if (const auto numeric = canonical_address(text)) {
    return Endpoint{*numeric, port_if_absent};
  }
  const std::size_t colon = text.ends_with(']') ? std::string_view::npos : text.rfind(':');
  const auto numeric = canonical_address(text.substr(0, colon));
  if (!numeric && text.find('%') != std::string_view::npos) {
    return fail(Errc::bad_config,
                "bad zone in {}: only a link-local IPv6 address has one, which names an interface; "
                "write it like [fe80::5%eth0]:7988",
                quote(text));
  }
  const auto port = colon == std::string_view::npos ? Result<std::uint16_t>(port_if_absent)
                                                    : parse_port(text, text.substr(colon + 1));
  if (!port) {
    return port.error();
  }
  if (numeric) {
    return Endpoint{*numeric, *port};
  }
  const std::string host = lower_case(text.substr(0, colon));
  if (!is_host_name(host)) {
    return fail(Errc::bad_config,
                "{} is not an address; write it like host, 10.0.0.5:7988 or [fd00::5]:7988",
                quote(text));
  }
  return Endpoint{host, *port};
}

Result<Endpoint> Endpoint::parse_peer(std::string_view text) {
  auto endpoint = text.find('@') == std::string_view::npos ? parse(text, default_port)
                                                           : endpoint_of_nid(trim(text));
  if (endpoint && endpoint->port == 0) {
    return fail(Errc::bad_config, "bad port in {}: give the one that the peer listens on",
                quote(text));
  }
  return endpoint;
}

std::string Endpoint::to_string() const {
  if (host.empty() && efa_nid) {
    return efa_nid->to_string() + (efa_nid->is_large_efa() ? "" : fmt::format(":{}", port));
  }
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

}  // namespace railyard
