#pragma once

#include <string_view>

#include <railyard/result.hpp>

namespace railyard::nixl_plugin {

/// Fails unless the NIXL that this process has loaded is of the release `built_for`. NIXL's classes
/// change between releases, while the version that it checks a plug-in for does not.
Status check_release(std::string_view built_for);

}  // namespace railyard::nixl_plugin
