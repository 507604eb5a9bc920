#include "sends.hpp"

#include "info.hpp"

namespace railyard::ofi {
namespace {

constexpr std::size_t longest_copy = std::size_t{32} * 1024;

/// Long copies must not pile up behind a slow receiver.
bool is_copied(const Send& send, const Peer& peer, bool on_host) {
  return send.payload.size() <= inject_size ||
         (send.payload.size() <= longest_copy && on_host && peer.prefers_copies && !peer.is_behind);
}

}  // namespace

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
  // A send that is copied need not take a round trip unless it asks to.
  const bool ends_now =
      is_copied(send, *peer, on_host) &&
      !operation.has(FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE);
  Options options{.on_host = on_host};
  if (!ends_now) {
    options.on_done = [&peers, peer, operation](const Status& status) {
      peer->is_behind = false;
      peers.end(*peer, operation, status);
    };
  }
  const Result<OperationId> sent = peer->session().send_tagged(message, std::move(options));
  if (!sent) [[unlikely]] {
    // The peer's `max-message-size` limits only copies.
    if (sent.error().code() == Errc::too_large && std::exchange(peer->prefers_copies, false)) {
      return start_send(send, worker, peers, on_host);
    }
    return peers.refuse(*peer, operation, sent.error());
  }
  if (ends_now) {
    peer->has_unconfirmed = true;
    peers.end(*peer, operation, {});
    // It is queued, and an application that only sends has no reason to poll for the credits.
    if (*sent != OperationId::none) {
      peer->is_behind = true;
      worker.poll();
    }
  }
  return 0;
}

}  // namespace railyard::ofi
