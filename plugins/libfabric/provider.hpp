#pragma once

#include <string>

#include <rdma/fabric.h>

#include "object.hpp"

namespace railyard::ofi {

/// The name of the provider, of its one fabric, and of its one domain.
inline constexpr const char* provider_name = "railyard";

/// Whether libfabric's log takes lines of the level `info`.
bool logs_info();
void log_info(const std::string& line);

class Fabric : public Object<Fabric, fid_fabric> {
 public:
  explicit Fabric(void* context);
};

}  // namespace railyard::ofi
