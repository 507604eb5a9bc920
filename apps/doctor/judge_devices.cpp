// Whether this user can get at the RDMA devices.

#include <algorithm>

#include "base/errors.hpp"
#include "doctor/chosen_ports.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

constexpr std::string_view give_to_container =
    "in a container, add `--device /dev/infiniband` to `docker run`";
constexpr std::string_view without_rdma_cm =
    ", so its lanes are RC only, and cannot be opened while discovery is down";

/// `files` are in /dev/infiniband, and `module` makes them.
Finding cannot_open(Verdict verdict, std::string_view files, std::string_view module, int error) {
  if (error == ENOENT) {
    return {verdict, fmt::format("/dev/infiniband/{} is missing", files),
            fmt::format("`sudo modprobe {}`; {}", module, give_to_container)};
  }
  const std::string summary =
      fmt::format("cannot open /dev/infiniband/{}: {}", files, errno_text(error));
  if (error == EACCES) {
    return {verdict, summary,
            fmt::format("`sudo chmod a+rw /dev/infiniband/{}`; the udev rules of the package "
                        "rdma-core make that last",
                        files)};
  }
  return {verdict, summary,
          error == EPERM ? fmt::format("allow it in the device cgroup: under systemd, drop "
                                       "`PrivateDevices=`; {}",
                                       give_to_container)
                         : "see `sudo dmesg` for the driver's complaint"};
}

Finding judge_device(const RdmaDevice& device, const Facts& facts) {
  if (!device.ports.empty() && device.opened) {
    if (!device.has_node_guid && device.ports.front().layer != LinkLayer::efa) {
      return {Verdict::warning,
              fmt::format("its node GUID is 0, which rdma_cm cannot use{}", without_rdma_cm),
              "on the host of this virtual function, `sudo ip link set PF vf N node_guid GUID`"};
    }
    return fine("can be opened");
  }
  const Verdict severity = severity_of_losing(device, facts);
  if (device.file_error != 0) {
    return cannot_open(severity, "uverbs*", "ib_uverbs", device.file_error);
  }
  if (!device.has_provider) {
    return {severity,
            fmt::format("libibverbs has no provider for {}",
                        device.kernel_driver.empty() ? "it" : "the driver " + device.kernel_driver),
            "`sudo apt-get install ibverbs-providers`, or the vendor's own; `ibv_devices` must "
            "then list it"};
  }
  if (!device.opened) {
    return explain(severity, device.opened.error(), "see `sudo dmesg` for the driver's complaint");
  }
  return not_applicable("not used: " + device.unsupported);
}

void judge_rdma_cm(const Facts& facts, std::span<const ChosenPort> ports, Findings& findings) {
  for (const ChosenPort& chosen : ports) {
    if (facts.rdma.rdma_cm_error != 0 && chosen.port.layer != LinkLayer::efa) {
      Finding finding =
          cannot_open(Verdict::warning, "rdma_cm", "rdma_ucm", facts.rdma.rdma_cm_error);
      finding.summary += without_rdma_cm;
      findings.add(chosen.port.name, std::move(finding));
    }
  }
}

void judge_umad(const Facts& facts, std::span<const ChosenPort> ports, Findings& findings) {
  for (const ChosenPort& chosen : ports) {
    const int error = chosen.port.umad_error;
    if (error == 0 || !chosen.active()) {
      continue;
    }
    // These files are root's alone on a healthy machine.
    Finding finding = not_applicable("no umad access, which only a node that shares paths needs");
    if (facts.requirements.share_paths || facts.rdma.root) {
      finding = cannot_open(Verdict::warning, "umad*", "ib_umad", error);
      finding.summary += ", so paths are not cached";
      if (error == EACCES) {
        finding.fix = "run the host's railyardd as root; other nodes then use its paths";
      }
    }
    findings.add(chosen.port.name, std::move(finding));
  }
}

}  // namespace

Findings check_devices(const Facts& facts) {
  if (!wants_rdma(facts.requirements)) {
    return without_rdma(facts, "");
  }
  Findings findings;
  for (const RdmaDevice& device : facts.rdma.devices) {
    findings.add(device.name, judge_device(device, facts));
  }
  for (const std::string& pci : facts.rdma.without_driver) {
    findings.add(pci, {Verdict::warning, "RDMA hardware for which the kernel has no RDMA device",
                       "load its module, as in `sudo modprobe mlx5_ib` or `sudo modprobe efa`"});
  }
  const std::vector<ChosenPort> ports = chosen_ports(facts);
  judge_rdma_cm(facts, ports, findings);
  judge_umad(facts, ports, findings);
  return findings.or_else(without_rdma(facts, ""));
}

}  // namespace railyard::doctor
