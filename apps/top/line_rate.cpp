#include "top/line_rate.hpp"

#include <cstdlib>

#include <fmt/core.h>

#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::apps::top {

double line_rate_of(std::string_view driver, std::string_view device, std::string_view sysfs) {
  if (driver == "shm" || device.find('/') != std::string_view::npos) {
    return 0;
  }
  // After a colon comes an RDMA device's port, or an interface's alias.
  const auto parts = split(device, ':');
  const bool rdma = driver == "ib" || driver == "efa";
  const std::string path = rdma ? fmt::format("{}/class/infiniband/{}/ports/{}/rate", sysfs,
                                              parts[0], parts.size() > 1 ? parts[1] : "1")
                                : fmt::format("{}/class/net/{}/speed", sysfs, parts[0]);
  const auto text = read_small_file(path, kib);
  const double bits = text ? std::strtod(text->c_str(), nullptr) * (rdma ? 1e9 : 1e6) : 0;
  return bits > 0 ? bits / 8 : 0;
}

}  // namespace railyard::apps::top
