// A method that libibverbs invokes by ioctl on its device file.
#pragma once

#include <rdma/rdma_user_ioctl_cmds.h>

#include "core/system.hpp"

namespace vnic {

/// Serves only attributes of up to 8 bytes, whose input is in the attribute itself.
class Method {
 public:
  explicit Method(void* argument) : header_(*static_cast<ib_uverbs_ioctl_hdr*>(argument)) {}

  [[nodiscard]] bool is(std::uint16_t object, std::uint16_t method) const {
    return header_.object_id == object && header_.method_id == method;
  }

  template <class T>
  [[nodiscard]] T input(std::uint16_t id) const {
    return read_as<T>(bytes_of(attribute(id).data));
  }

  void output(std::uint16_t id, std::uint32_t value) const {
    ib_uverbs_attr& room = attribute(id);
    require(room.len == sizeof value);
    std::memcpy(reinterpret_cast<void*>(room.data), &value, sizeof value);
    room.flags |= UVERBS_ATTR_F_VALID_OUTPUT;
  }

  void output_handle(std::uint16_t id, std::uint32_t handle) const { attribute(id).data = handle; }

 private:
  [[nodiscard]] ib_uverbs_attr& attribute(std::uint16_t id) const {
    const std::span all(&header_.attrs[0], header_.num_attrs);
    const auto found = std::ranges::find(all, id, &ib_uverbs_attr::attr_id);
    require(found != all.end());
    return *found;
  }

  ib_uverbs_ioctl_hdr& header_;
};

}  // namespace vnic
