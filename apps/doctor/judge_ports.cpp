// The state, the subnet, the subnet manager, the GIDs and the MTU of each port.

#include <algorithm>

#include <fmt/core.h>

#include "doctor/chosen_ports.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

// IPv4, UDP, the transport's headers and its CRC, around the payload of an RDMA write.
constexpr unsigned roce_headers = 60;
// What Linux wants of an interface before it gives the port an MTU of 4096, rounded up.
constexpr unsigned roomy_interface_mtu = 4200;

std::string interface_of(const ChosenPort& chosen) {
  if (chosen.address) {
    return chosen.address->interface;
  }
  return chosen.port.addresses.empty() ? "INTERFACE" : chosen.port.addresses.front().interface;
}

Finding judge_dead_port(const ChosenPort& chosen) {
  const auto down = [&](std::string_view why, std::string_view fix) {
    return Finding{chosen.severity, fmt::format("down: {}", why),
                   fmt::format("{}; or leave it out of --net", fix)};
  };
  if (chosen.port.layer != LinkLayer::infiniband) {
    return down("its interface is down, or has no carrier",
                fmt::format("`sudo ip link set {} up`, and check the cable and the switch port",
                            interface_of(chosen)));
  }
  switch (chosen.port.physical) {
    case PhysicalState::disabled:
      return down("the port is disabled", "enable it with `ibportstate`, or reload its driver");
    case PhysicalState::training:
    case PhysicalState::error_recovery:
      return down("the link does not finish training",
                  "reseat or replace the cable, and match the speed of the switch port");
    case PhysicalState::link_up:
      return down("the physical link is up, but not the logical one",
                  "see `sudo dmesg` and the subnet manager's log");
    default:
      return down("polling, with nothing at the other end", "check the cable and the switch port");
  }
}

Finding judge_manager(const ChosenPort& chosen) {
  const RdmaPort& port = chosen.port;
  if (port.manager_lid == 0) {
    return {chosen.severity, "the link is up, but no subnet manager has found it",
            "start one on a switch, or on one host with `sudo systemctl start opensm`"};
  }
  if (port.lid == 0 || !chosen.active()) {
    return {chosen.severity,
            fmt::format("the manager at LID {} has not {}", port.manager_lid,
                        port.lid == 0 ? "given it a LID" : "made it active"),
            "check that `sudo sminfo` finds a master, and read that manager's log"};
  }
  return fine(fmt::format("the manager is at LID {}", port.manager_lid));
}

Finding judge_roce_gids(const ChosenPort& chosen) {
  const auto has_ip = [](const ib::PortAddress& address) { return address.ip.has_value(); };
  if (std::ranges::none_of(chosen.port.addresses, has_ip)) {
    return {chosen.severity, "no GID holds an IP address, which RoCE needs",
            fmt::format("`sudo ip address add ADDRESS/PREFIX dev {}`; if it has one, look for it "
                        "in `ibv_devinfo -v`",
                        interface_of(chosen))};
  }
  if (!chosen.address) {
    return explain(chosen.severity, chosen.address.error(), "see `ibv_devinfo -v`");
  }
  const ib::PortAddress& address = *chosen.address;
  if (address.fabric == ib::Fabric::roce_v1) {
    return {Verdict::warning,
            fmt::format("GID {} ({}) is RoCE v1, which crosses no router and reaches no v2 peer",
                        address.gid_index, address.ip->host()),
            "drop gid_index, or enable RoCE v2 in the NIC's firmware and driver"};
  }
  return fine(fmt::format("RoCE v2, GID {}", address.gid_index));
}

Finding judge_gids(const ChosenPort& chosen) {
  if (chosen.port.gids == 0) {
    return {chosen.severity, "the GID table is empty",
            chosen.port.layer == LinkLayer::ethernet
                ? "give its interface an IP address; a container needs that interface in its own "
                  "network namespace, or `--network host`"
                : "give the port a GUID; a virtual function has none until its host sets one"};
  }
  if (chosen.port.layer == LinkLayer::ethernet) {
    return judge_roce_gids(chosen);
  }
  return fine(chosen.address ? "named by an IPoIB address" : "no IPoIB address, so named by GID");
}

Finding judge_mtu(const ChosenPort& chosen, unsigned largest_in_use) {
  const RdmaPort& port = chosen.port;
  const std::string interface = interface_of(chosen);
  const auto carrier = port.interface_mtus.find(interface);
  const unsigned room = carrier == port.interface_mtus.end() ? 0 : carrier->second;
  const std::string raise =
      port.layer == LinkLayer::ethernet
          ? fmt::format("`sudo ip link set {} mtu {}`, on every host and switch port alike",
                        interface, roomy_interface_mtu)
          : "raise the MTU of the switch port, and of the partition in the subnet manager";
  if (room != 0 && room < chosen.mtu + roce_headers) {
    return {Verdict::failure,
            fmt::format("packets of {} bytes and their headers do not fit {}, whose MTU is {}",
                        chosen.mtu, interface, room),
            raise + "; or set a lower mtu in --net"};
  }
  if (chosen.mtu_is_set) {
    return fine(std::to_string(chosen.mtu));
  }
  if (chosen.mtu < largest_in_use) {
    return {Verdict::warning,
            fmt::format("{}, where other ports have {}", chosen.mtu, largest_in_use), raise};
  }
  if (chosen.mtu < port.largest_mtu) {
    return {Verdict::warning,
            fmt::format("{}, where the port could do {}, which costs bandwidth", chosen.mtu,
                        port.largest_mtu),
            raise};
  }
  return fine(std::to_string(chosen.mtu));
}

}  // namespace

Findings check_ports(const Facts& facts) {
  Findings findings;
  for (const ChosenPort& chosen : chosen_ports(facts)) {
    if (chosen.port.layer == LinkLayer::efa) {
      findings.add(chosen.port.name, fine("an EFA is always active; give a peer to test it"));
    } else {
      findings.add(chosen.port.name,
                   chosen.has_link() ? fine("the link is up") : judge_dead_port(chosen));
    }
  }
  for (const NodeStatus::Rail& rail : facts.node.rails) {
    const auto names_it = [&](const RailSpec& spec) {
      return spec.device == rail.device || rail.nid.starts_with(spec.device + '@');
    };
    if (rail.driver == "tcp" && rail.state == "down") {
      findings.add(rail.device,
                   {std::ranges::any_of(facts.requirements.nets, names_it) ? Verdict::failure
                                                                           : Verdict::warning,
                    "down, or without a carrier",
                    fmt::format("`sudo ip link set {} up`, and check the cable", rail.device)});
    }
  }
  return findings.or_else(without_rdma(facts, "port to look at"));
}

Findings check_shared_subnet(const Facts& facts) {
  Findings findings;
  for (const SharedSubnet& shared : facts.shared_subnets) {
    if (!shared.pinnable) {
      findings.add(shared.interface,
                   explain(Verdict::warning, shared.pinnable.error(), "give it its own subnet"));
    }
    if (shared.shares_arp) {
      findings.add(
          shared.interface,
          {Verdict::warning,
           fmt::format("another interface of its subnet speaks for it in ARP, so {}",
                       shared.rdma ? "RDMA connections can reach the wrong port"
                                   : "its lanes can take a second longer to open, and be reset"),
           "`sudo sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`"});
    } else if (shared.pinnable && shared.routed) {
      findings.add(shared.interface, fine("its traffic keeps to it"));
    } else if (shared.pinnable) {
      findings.add(shared.interface,
                   fine(fmt::format("its lanes keep to it; without source routing, new peers are "
                                    "answered by {}",
                                    shared.sibling)));
    }
  }
  return findings.or_else(not_applicable("no rail shares its subnet with another interface"));
}

Findings check_subnet_manager(const Facts& facts) {
  Findings findings;
  for (const ChosenPort& chosen : chosen_ports(facts)) {
    if (chosen.port.layer == LinkLayer::infiniband && chosen.has_link()) {
      findings.add(chosen.port.name, judge_manager(chosen));
    }
  }
  return findings.or_else(without_rdma(facts, "InfiniBand link"));
}

Findings check_gids(const Facts& facts) {
  Findings findings;
  for (const ChosenPort& chosen : chosen_ports(facts)) {
    if (chosen.port.layer != LinkLayer::efa && chosen.active()) {
      findings.add(chosen.port.name, judge_gids(chosen));
    }
  }
  return findings.or_else(without_rdma(facts, "active InfiniBand or RoCE port"));
}

Findings check_mtu(const Facts& facts) {
  const std::vector<ChosenPort> ports = chosen_ports(facts);
  std::map<LinkLayer, unsigned> largest;
  for (const ChosenPort& chosen : ports) {
    unsigned& known = largest[chosen.port.layer];
    known = std::max(known, chosen.usable() ? chosen.mtu : 0);
  }
  Findings findings;
  for (const ChosenPort& chosen : ports) {
    if (chosen.port.layer != LinkLayer::efa && chosen.usable()) {
      findings.add(chosen.port.name, judge_mtu(chosen, largest[chosen.port.layer]));
    }
  }
  return findings.or_else(without_rdma(facts, "working InfiniBand or RoCE port"));
}

}  // namespace railyard::doctor
