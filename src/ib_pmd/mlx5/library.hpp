#pragma once

#include <infiniband/mlx5dv.h>

#include "base/dynamic_library.hpp"
#include "verbs/device.hpp"

namespace railyard::ib::mlx5 {

/// A provider works only with the libibverbs of its own release, so it is not linked. Before
/// libibverbs lists an mlx5 it has loaded the right one, and that copy is found here.
struct Library final : DynamicLibrary {
  Library() : DynamicLibrary("libmlx5.so.1", "ibverbs-providers") {}

  decltype(&mlx5dv_is_supported) is_supported = find("mlx5dv_is_supported", "MLX5_1.8");
  decltype(&mlx5dv_init_obj) init_obj = find("mlx5dv_init_obj", "MLX5_1.2");
  decltype(&mlx5dv_modify_qp_lag_port) modify_qp_lag_port =
      find("mlx5dv_modify_qp_lag_port", "MLX5_1.14");
};

inline const Library& library() {
  static const Library loaded;
  return loaded;
}

inline bool is_mlx5(const verbs::Device& device) {
  return library().status() && library().is_supported(device.context()->device);
}

}  // namespace railyard::ib::mlx5
