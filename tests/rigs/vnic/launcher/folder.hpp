// Makes the folder of a simulated host.
#pragma once

#include "core/fabric.hpp"

namespace vnic {

/// The folder appears whole or not at all. If another process makes it first, that one stays.
void create_host(const Settings& settings, const std::vector<Hardware>& devices);

// Each changes the sysfs tree `sys`. A device that is hidden keeps its PCI function.
void show_device(const std::filesystem::path& sys, Place place, const Hardware& hardware);
void hide_device(const std::filesystem::path& sys, Place place, const Hardware& hardware);
void show_port(const std::filesystem::path& sys, Place place, const Hardware& hardware, bool up);

/// A path to the host's sysfs that is short enough for libibverbs.
std::filesystem::path sysfs_of(const Settings& settings);

std::string to_text(std::span<const std::uint8_t> gid_or_guid);

}  // namespace vnic
