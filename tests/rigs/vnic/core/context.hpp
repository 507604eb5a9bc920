// An open device file. This class does what the kernel's verbs core does; a model adds the driver.
#pragma once

#include <set>

#include "core/command.hpp"
#include "core/fabric.hpp"
#include "core/method.hpp"
#include "core/objects.hpp"
#include "core/posted_writes.hpp"
#include "core/traps.hpp"

namespace vnic {

/// What the contexts of one process share.
struct Machine {
  explicit Machine(Settings settings) : fabric(std::move(settings)) {}

  Fabric fabric;
  /// By the descriptor that the program holds.
  std::map<int, std::shared_ptr<Channel>> channels;
  /// How often each entry of a device's table of registrations has been used.
  std::map<std::pair<Place, std::uint32_t>, std::uint32_t> mr_uses;
  std::map<Place, PostedWrites> posted_writes;
  /// The first PSNs that rdma_cm has chosen. A QP with another was connected by hand.
  std::multiset<std::uint32_t> cm_psns;
  Engine engine;
};

class Context {
 public:
  static constexpr std::uint64_t file_size = std::uint64_t{1} << 44;  // sparse
  static constexpr std::uint32_t completion_vectors = 4;

  Context(Machine& machine, Place place, int file);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() { posted_writes_.flush_all(); }

  /// Throws std::system_error to refuse.
  virtual void execute(const Command& command);
  /// The library passes relaxed ordering on only if it got its context by ioctl.
  void get_context(const Method& method);
  void open_async_events(const Method& method);
  ib_uverbs_reg_mr_resp reg_mr(const ib_uverbs_reg_mr& request, Pinned pinned);

  [[nodiscard]] Machine& machine() const { return machine_; }
  [[nodiscard]] Place place() const { return place_; }
  [[nodiscard]] DeviceState& device() const { return device_; }
  [[nodiscard]] PostedWrites& posted_writes() const { return posted_writes_; }
  [[nodiscard]] std::uint32_t device_life() const { return life_; }
  /// It stays so when the device has come back.
  [[nodiscard]] bool has_lost_device() const { return device_.life != life_; }
  [[nodiscard]] const ProviderCalls& calls() const { return calls_; }
  [[nodiscard]] const std::shared_ptr<Channel>& async_events() const { return async_events_; }
  Region allocate(std::size_t size);

 protected:
  /// The driver's part of get_context().
  virtual void describe_context(const Method& method) = 0;
  /// The IBV_ACCESS flags that a registration may have.
  [[nodiscard]] virtual std::uint32_t supported_rights() const = 0;
  /// The errno of a command that the removal of the device keeps from being done.
  [[nodiscard]] virtual int error_when_lost() const = 0;
  /// Refuses all but those that destroy, if the device is lost.
  void require_device(const Command& command) const;
  void hang_up_channels();

  /// Call this for each new CQ, with the address that the command gives for it.
  void trap_calls(std::uint64_t cq);
  [[nodiscard]] int file() const { return file_; }
  [[nodiscard]] std::shared_ptr<Channel> find_channel(int fd) const;

  std::uint32_t add(std::shared_ptr<Object> object) {
    return add(std::move(object), ++last_handle_);
  }
  std::uint32_t add(std::shared_ptr<Object> object, std::uint32_t handle);

  template <class T>
  [[nodiscard]] std::shared_ptr<T> find(std::uint32_t handle) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end());
    auto object = std::dynamic_pointer_cast<T>(found->second);
    require(object != nullptr);
    return object;
  }

  /// Returns the last reference.
  template <class T>
  std::shared_ptr<T> remove(std::uint32_t handle) {
    auto object = find<T>(handle);
    require(object.use_count() == 2, EBUSY);
    objects_.erase(handle);
    return object;
  }

 private:
  void create_channel(const Command& command);

  Machine& machine_;
  Place place_;
  DeviceState& device_;
  std::uint32_t life_;
  std::optional<Claims::Claim> claim_;  // tells --add that the device is open
  PostedWrites& posted_writes_;
  int file_;  // the program's
  std::uint64_t next_key_;
  ProviderCalls calls_;
  std::shared_ptr<Channel> async_events_;
  std::vector<std::weak_ptr<Channel>> channels_;
  std::uint32_t last_handle_ = Trap::max_handles;
  std::map<std::uint32_t, std::shared_ptr<Object>> objects_;
};

}  // namespace vnic
