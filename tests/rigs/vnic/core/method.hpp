// A method that libibverbs invokes by ioctl on its device file.
#pragma once

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "core/system.hpp"

namespace vnic {

class Method {
 public:
  explicit Method(void* argument) : header_(*static_cast<ib_uverbs_ioctl_hdr*>(argument)) {}

  [[nodiscard]] bool is(std::uint16_t object, std::uint16_t method) const {
    return header_.object_id == object && header_.method_id == method;
  }

  /// What the program's version of T lacks is zero. Up to 8 bytes are in the attribute itself.
  template <class T>
  [[nodiscard]] T input(std::uint16_t id) const {
    const ib_uverbs_attr& given = attribute(id);
    return read_as<T>(given.len <= sizeof given.data
                          ? bytes_of(given.data)
                          : Bytes(reinterpret_cast<const std::byte*>(given.data), given.len));
  }

  template <class T>
  void output(std::uint16_t id, const T& value) const {
    ib_uverbs_attr& room = attribute(id);
    fill({reinterpret_cast<std::byte*>(room.data), room.len}, bytes_of(value));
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
