#pragma once

// Which RDMA ports the settings mean, and how much a fault of one matters.

#include <vector>

#include "doctor/facts.hpp"
#include "doctor/finding.hpp"

namespace railyard::doctor {

struct ChosenPort {
  const RdmaPort& port;
  /// The IP address that its rail would have.
  Result<ib::PortAddress> address;
  /// In bytes: the port's, or the setting's if that is lower.
  unsigned mtu;
  bool mtu_is_set;
  /// Of a fault that makes it useless.
  Verdict severity;

  [[nodiscard]] bool active() const;
  /// Whether there is a cable and a partner, whatever the subnet manager does.
  [[nodiscard]] bool has_link() const;
  [[nodiscard]] bool usable() const;
};

bool wants_rdma(const Requirements& requirements);
std::vector<ChosenPort> chosen_ports(const Facts& facts);

/// A failure if `--net` names the device, or RDMA is wanted and no port works. Otherwise a warning:
/// a second port often has no cable, and a container sees devices that it was not given.
Verdict severity_of_losing(const RdmaDevice& device, const Facts& facts);

/// For a check of RDMA that has nothing to look at; `lacking` is what it would have looked at.
Finding without_rdma(const Facts& facts, std::string_view lacking);

}  // namespace railyard::doctor
