#include "verbs/cm.hpp"

#include "base/errors.hpp"

namespace railyard::verbs {

bool CmId::is_bound_to(const Device& device, std::uint8_t port) const {
  return id_->verbs != nullptr && id_->port_num == port &&
         device.name() == ibv_get_device_name(id_->verbs->device);
}

void relist_cm_devices() {
  const std::unique_ptr<ibv_context*, Deleter<rdma_free_devices>> listed(rdma_get_devices(nullptr));
}

Result<CmChannel> CmChannel::create() {
  rdma_event_channel* const channel = rdma_create_event_channel();
  if (channel == nullptr) {
    return fail(Errc::no_device,
                "cannot open rdma_cm: {}; load the module rdma_ucm, and check the permissions of "
                "/dev/infiniband/rdma_cm",
                errno_text(errno));
  }
  set_non_blocking(channel->fd);
  return CmChannel(channel);
}

Result<CmId> CmChannel::create_id(CmUser& user, rdma_port_space space) const {
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel_.get(), &id, &user, space) != 0) {
    return system_error("create an rdma_cm id");
  }
  return CmId(channel_, id);
}

bool CmChannel::dispatch() const {
  rdma_cm_event* raw = nullptr;
  if (rdma_get_cm_event(channel_.get(), &raw) != 0) {
    return false;
  }
  // The private data has the same place in both kinds of parameters.
  const auto* const data = static_cast<const std::byte*>(raw->param.conn.private_data);
  const std::size_t size = data != nullptr ? raw->param.conn.private_data_len : 0;
  CmEvent event{
      .type = raw->event,
      .status = raw->status,
      .private_data = Buffer(data, data + size),
      .request = raw->event == RDMA_CM_EVENT_CONNECT_REQUEST ? CmId(channel_, raw->id) : CmId()};
  // A request's id inherits the listener's user.
  auto* const user = static_cast<CmUser*>(raw->id->context);
  rdma_ack_cm_event(raw);  // This comes first, since destroying an id waits for it.
  user->on_cm_event(event);
  return true;
}

}  // namespace railyard::verbs
