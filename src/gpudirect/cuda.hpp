#pragma once

#include <railyard/device.hpp>

namespace railyard::cuda {

inline constexpr std::string_view provider_name = "cuda";
inline constexpr const char* library_name = "libcuda.so.1";

enum class Load : bool { if_loaded, always };

/// With `if_loaded`, this says "try again" while the program has not loaded libcuda itself.
Result<std::unique_ptr<DeviceProvider>> make_provider(Load load);

}  // namespace railyard::cuda
