#include "verbs/device.hpp"

#include <fcntl.h>

#include <algorithm>
#include <span>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::verbs {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {}

  [[nodiscard]] std::span<ibv_device*> devices() const {
    return {list_.get(), list_ ? static_cast<std::size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  std::unique_ptr<ibv_device*, Deleter<ibv_free_device_list>> list_;
};

/// Before Linux 5.12, a fork could leave the parent with copies of its pinned pages.
void keep_pinned_pages_from_children() {
  static const bool once = ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init() == 0;
  (void)once;
}

}  // namespace

std::vector<std::string> list_devices(ibv_transport_type transport) {
  const DeviceList list;
  std::vector<std::string> names;
  for (ibv_device* const device : list.devices()) {
    if (device->transport_type == transport) {
      names.emplace_back(ibv_get_device_name(device));
    }
  }
  std::ranges::sort(names);
  return names;
}

void set_non_blocking(int fd) { ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK); }

Result<std::shared_ptr<Device>> Device::open(const std::string& name) {
  keep_pinned_pages_from_children();
  const DeviceList list;
  const auto devices = list.devices();
  const auto found = std::ranges::find(devices, name, ibv_get_device_name);
  if (found == devices.end()) {
    return fail(Errc::no_device, "the RDMA device {} has gone", name);
  }
  Context context(ibv_open_device(*found));
  if (!context) {
    return fail(Errc::no_device,
                "cannot open the RDMA device {}: {}; check the permissions of /dev/infiniband",
                name, errno_text(errno));
  }
  ibv_device_attr limits{};
  if (const int error = ibv_query_device(context.get(), &limits); error != 0) {
    return system_error("query " + name, error);
  }
  ProtectionDomain domain(ibv_alloc_pd(context.get()));
  if (!domain) {
    return system_error("allocate a protection domain on " + name);
  }
  set_non_blocking(context->async_fd);
  return std::make_shared<Device>(std::move(context), std::move(domain), limits);
}

Device::Device(Context context, ProtectionDomain domain, const ibv_device_attr& limits)
    : context_(std::move(context)), domain_(std::move(domain)), limits_(limits) {
  const std::string folder = static_cast<const char*>(context_->device->ibdev_path);
  if (const auto interface = read_small_file(folder + "/parent", 64 * kib)) {
    carrier_file_ = fmt::format("/sys/class/net/{}/carrier", trim(*interface));
  }
}

void Device::settle_carrier() const {
  // Since Linux 6.8, reading the carrier file runs the interface's pending link event.
  if (!carrier_file_.empty()) {
    std::ignore = read_small_file(carrier_file_, 64 * kib);
  }
}

Result<ibv_port_attr> Device::port(std::uint8_t number) const {
  ibv_port_attr attributes{};
  if (const int error = ibv_query_port(context(), number, &attributes); error != 0) {
    return system_error(fmt::format("query {}:{}", name(), number), error);
  }
  return attributes;
}

std::string Device::port_folder(std::uint8_t number) const {
  return fmt::format("{}/ports/{}", static_cast<const char*>(context_->device->ibdev_path), number);
}

std::vector<ibv_gid_entry> Device::gids(std::uint8_t port_number) const {
  // The call lists every port's entries, and fails unless they all fit.
  std::size_t room = 0;
  for (unsigned number = 1; number <= limits_.phys_port_cnt; ++number) {
    const auto attributes = port(static_cast<std::uint8_t>(number));
    room += attributes ? static_cast<std::size_t>(attributes->gid_tbl_len) : 0;
  }
  std::vector<ibv_gid_entry> entries(room);
  const ssize_t count = ibv_query_gid_table(context(), entries.data(), entries.size(), 0);
  entries.resize(count > 0 ? static_cast<std::size_t>(count) : 0);
  std::erase_if(entries, [&](const ibv_gid_entry& entry) { return entry.port_num != port_number; });
  return entries;
}

std::optional<ibv_async_event> Device::next_event() const {
  ibv_async_event event{};
  if (ibv_get_async_event(context(), &event) != 0) {
    return {};
  }
  ibv_ack_async_event(&event);
  return event;
}

}  // namespace railyard::verbs
