#pragma once

// rdma_cm's channels, ids and events. One thread reads a channel and destroys its ids.

#include <memory>

#include <rdma/rdma_cma.h>

#include "base/codec.hpp"
#include "base/immovable.hpp"
#include "verbs/device.hpp"

namespace railyard::verbs {

struct CmEvent;

/// Hears an id's events. It may destroy the id, or itself, from the call.
class CmUser : Immovable {
 public:
  virtual void on_cm_event(CmEvent& event) = 0;

 protected:
  CmUser() = default;
  ~CmUser() = default;
};

/// An rdma_cm id, which keeps its channel open.
class CmId {
 public:
  CmId() = default;
  CmId(std::shared_ptr<rdma_event_channel> channel, rdma_cm_id* id)
      : id_(id, Destroy{std::move(channel)}) {}

  explicit operator bool() const { return id_ != nullptr; }
  [[nodiscard]] rdma_cm_id* get() const { return id_.get(); }
  void report_to(CmUser& user) const { id_->context = &user; }
  [[nodiscard]] bool is_bound_to(const Device& device, std::uint8_t port) const;

 private:
  struct Destroy {
    std::shared_ptr<rdma_event_channel> channel;
    void operator()(rdma_cm_id* id) const { rdma_destroy_id(id); }
  };

  std::unique_ptr<rdma_cm_id, Destroy> id_;
};

/// A copy of an event that has been acknowledged.
struct CmEvent {
  rdma_cm_event_type type;
  /// A negative errno or, for a rejection, InfiniBand's reason.
  int status;
  /// The kernel pads it with zeros.
  Buffer private_data;
  /// The new id of a connection request. Leaving it here refuses the request.
  CmId request;
};

/// librdmacm keeps its own context of each device that it has used, even one that has gone. That
/// holds up some drivers' removal, and on older kernels hides the device that returns. This makes
/// it list the devices again, but it then never uses one that it could not open.
void relist_cm_devices();

class CmChannel {
 public:
  static Result<CmChannel> create();

  [[nodiscard]] int fd() const { return channel_->fd; }
  Result<CmId> create_id(CmUser& user, rdma_port_space space = RDMA_PS_TCP) const;
  /// Gives the next event to its id's user. False if there is none.
  [[nodiscard]] bool dispatch() const;

 private:
  explicit CmChannel(rdma_event_channel* channel) : channel_(channel, rdma_destroy_event_channel) {}

  std::shared_ptr<rdma_event_channel> channel_;
};

}  // namespace railyard::verbs
