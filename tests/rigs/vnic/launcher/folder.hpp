// Makes the folder of a simulated host.
#pragma once

#include "core/fabric.hpp"

namespace vnic {

/// The folder appears whole or not at all. If another process makes it first, that one stays.
void create_host(const Settings& settings, const std::vector<Hardware>& devices);

/// Brings sysfs up to date with a port's state, and takes a device that was removed out of it.
void show_port(const Settings& settings, Place place, const DeviceState& device);

/// A path to the host's sysfs that is short enough for libibverbs.
std::filesystem::path sysfs_of(const Settings& settings);

std::string to_text(std::span<const std::uint8_t> gid_or_guid);

}  // namespace vnic
