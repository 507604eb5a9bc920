// The kernel objects that are the same on every device.
#pragma once

#include <memory>

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>

#include "core/host.hpp"
#include "core/pinning.hpp"

namespace vnic {

/// One object depends on another by sharing it, and cannot be destroyed while it is shared.
class Object {
 public:
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;
};

class Mr;

class Pd : public Object {
 public:
  /// The memory that a key grants, if it grants all of it with these rights.
  [[nodiscard]] std::optional<std::span<std::byte>> translate(std::uint32_t key,
                                                              std::uint64_t address,
                                                              std::uint64_t length,
                                                              std::uint32_t rights) const;
  /// Every write to such memory goes through here, since a GPU may not see it at once.
  void store(std::span<std::byte> memory, Bytes bytes) const;
  // Of a key that grants something.
  [[nodiscard]] bool is_relaxed(std::uint32_t key) const {
    return (grants_.at(key).rights & IB_UVERBS_ACCESS_RELAXED_ORDERING) != 0;
  }
  [[nodiscard]] bool is_on_gpu(std::uint32_t key) const { return grants_.at(key).peer != nullptr; }
  void note_read(std::uint32_t key) const;

 private:
  friend Mr;

  struct Grant {
    std::byte* memory;
    std::uint64_t address;  // as work requests name it
    std::uint64_t length;
    std::uint32_t rights;
    PeerMapping* peer;
  };

  std::map<std::uint32_t, Grant> grants_;
  /// The grants of GPU memory, by where the model sees it.
  std::map<const std::byte*, const Grant*> peers_;
};

class Mr : public Object {
 public:
  Mr(std::shared_ptr<Pd> pd, Claims::Claim claim, Claims::Pages pages, std::uint32_t key,
     const ib_uverbs_reg_mr& request, std::unique_ptr<PeerMapping> peer);
  ~Mr() override;

 private:
  std::shared_ptr<Pd> pd_;
  Claims::Claim claim_;
  Claims::Pages pages_;
  std::uint32_t key_;
  std::unique_ptr<PeerMapping> peer_;
};

/// A pipe of events, each of which begins with the address of the program's object.
class Channel {
 public:
  static constexpr std::size_t completion_event = sizeof(ib_uverbs_comp_event_desc);
  static constexpr std::size_t async_event = sizeof(ib_uverbs_async_event_desc);

  Channel(Fd writer, std::size_t event_size);

  /// False if thousands of events are unread already.
  bool post(std::uint64_t object, std::uint32_t type = 0);
  /// Takes back the events of an object that the program has not read, and counts them.
  std::uint32_t withdraw(std::uint64_t object);
  /// From now on the program's descriptor is always ready, and gives no more than it holds.
  void hang_up() { writer_.reset(); }

 private:
  std::optional<Fd> writer_;
  Fd reader_;  // opened anew, so that it does not share the program's O_NONBLOCK
  std::size_t event_size_;
};

/// Queue memory or a register. The provider maps it from the device file, at the offset key().
class Region {
 public:
  Region(int device_file, std::uint64_t key, std::size_t size)
      : key_(key), mapping_(device_file, key, size) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { madvise(mapping_.data(), mapping_.size(), MADV_REMOVE); }

  [[nodiscard]] std::uint64_t key() const { return key_; }
  [[nodiscard]] std::size_t size() const { return mapping_.size(); }
  [[nodiscard]] std::byte* data() const { return mapping_.data(); }
  [[nodiscard]] std::atomic_ref<std::uint32_t> word() const {
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(data()));
  }

 private:
  std::uint64_t key_;
  Mapping mapping_;
};

}  // namespace vnic
