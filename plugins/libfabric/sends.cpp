#include "sends.hpp"

#include "info.hpp"

namespace railyard::ofi {

ssize_t start_send(const Send& send, const Worker& worker, Peers& peers, bool on_host) {
  const Operation operation = send.operation;
  if (operation.has(FI_INJECT) && send.payload.size() > inject_size) {
    return -FI_EMSGSIZE;
  }
  Peer* const peer = (send.tag & untagged_bit) == 0 ? peers.reach(send.to) : nullptr;
  if (peer == nullptr) {
    return -FI_EINVAL;
  }
  if (peer->loss) [[unlikely]] {
    return peers.refuse(*peer, operation, *peer->loss);
  }
  const TaggedMessage message{
      .tag = operation.has(FI_TAGGED) ? send.tag : untagged_bit,
      .payload = send.payload,
      .data = operation.has(FI_REMOTE_CQ_DATA) ? send.data % has_data_bit | has_data_bit : 0,
      .synchronous = operation.has(FI_MATCH_COMPLETE)};
  // A short payload is copied, so its send need not take a round trip unless it asks to.
  const bool ends_now =
      send.payload.size() <= inject_size &&
      !operation.has(FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE);
  Options options{.on_host = on_host};
  if (!ends_now) {
    options.on_done = [&peers, peer, operation](const Status& status) {
      peers.end(*peer, operation, status);
    };
  }
  const Result<OperationId> sent = peer->session().send_tagged(message, std::move(options));
  if (!sent) [[unlikely]] {
    return peers.refuse(*peer, operation, sent.error());
  }
  if (ends_now) {
    peer->has_unconfirmed = true;
    peers.end(*peer, operation, {});
    // It is queued, and an application that only sends has no reason to poll for the credits.
    if (*sent != OperationId::none) {
      worker.poll();
    }
  }
  return 0;
}

}  // namespace railyard::ofi
