// What befalls a device while programs use it.
#pragma once

#include "launcher/options.hpp"

namespace vnic {

/// Does the options' action to their target on this host.
void change_target(const Options& options, const std::filesystem::path& host_folder);

}  // namespace vnic
