#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <railyard/result.hpp>

#include "base/immovable.hpp"
#include "verbs/handles.hpp"

namespace railyard::verbs {

/// Names the devices that speak `transport`. There are none on a machine without RDMA.
std::vector<std::string> list_devices(ibv_transport_type transport);

/// rdma-core's descriptors block unless told otherwise.
void set_non_blocking(int fd);

/// An open device and a protection domain. The context is its own, not the one that librdmacm
/// shares across the process, so that no other reader takes its events. Any thread may use it.
class Device : Immovable {
 public:
  static Result<std::shared_ptr<Device>> open(const std::string& name);
  Device(Context context, ProtectionDomain domain, const ibv_device_attr& limits);

  [[nodiscard]] std::string name() const { return ibv_get_device_name(context_->device); }
  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }

  /// Ports count from 1.
  [[nodiscard]] Result<ibv_port_attr> port(std::uint8_t number) const;
  /// The port's folder in sysfs.
  [[nodiscard]] std::string port_folder(std::uint8_t number) const;
  /// The entries of the port's GID table that are in use.
  [[nodiscard]] std::vector<ibv_gid_entry> gids(std::uint8_t port_number) const;

  /// On Soft-RoCE, waits until the kernel has dealt with a carrier that has just been lost. Until
  /// then, what rdma_cm sends is dropped, and that fails its queue pair for good.
  void settle_carrier() const;

  /// Readable while `next_event` has something.
  [[nodiscard]] int event_fd() const { return context_->async_fd; }
  /// The event is already acknowledged, so the object that it names is safe only on the thread that
  /// destroys such objects.
  [[nodiscard]] std::optional<ibv_async_event> next_event() const;

  /// For whoever reads the fatal event. The device has then stopped, and completes nothing more.
  void mark_gone() { gone_ = true; }
  [[nodiscard]] bool is_gone() const { return gone_; }

 private:
  Context context_;
  ProtectionDomain domain_;
  ibv_device_attr limits_;
  std::string carrier_file_;  ///< only on Soft-RoCE
  std::atomic<bool> gone_ = false;
};

}  // namespace railyard::verbs
