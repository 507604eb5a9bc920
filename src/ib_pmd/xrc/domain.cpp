#include "ib_pmd/xrc/domain.hpp"

#include <fcntl.h>

#include "base/errors.hpp"

namespace railyard::ib::xrc {
namespace {

struct XrcCarrier final : pmd::Carrier {
  XrcCarrier(pmd::Request& request, std::unique_ptr<Setup> its_setup)
      : pmd::Carrier(request), setup(std::move(its_setup)) {
    key = setup->token();
  }

  Status start() override {
    return setup->connect(request_.ticket(), [this](pmd::MadeLane lane, Bytes ticket) {
      request_.finish(std::move(lane), ticket);
    });
  }

  std::unique_ptr<Setup> setup;
};

std::tuple<std::string, std::uint32_t, bool, std::uint32_t> key_of(
    const IncomingRequest& incoming) {
  const CmTerms& terms = incoming.terms;
  return {incoming.from.to_string(), std::uint32_t{terms.tag}, terms.reciprocal != 0,
          std::uint32_t{terms.target}};
}

void send_answer(const IncomingRequest& incoming, const Result<Buffer>& acceptance) {
  if (acceptance) {
    // If this fails, the request comes again or the set-up times out.
    std::ignore = accept_sidr(incoming.id.get(), incoming.terms, *acceptance);
  } else {
    refuse(incoming.id.get(), acceptance.error());
  }
}

}  // namespace

Result<XrcDomain> Domain::open(const std::shared_ptr<verbs::Device>& device) {
  if ((device->limits().device_cap_flags & IBV_DEVICE_XRC) == 0) {
    return XrcDomain();
  }
  ibv_xrcd_init_attr wanted{.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                            .fd = -1,  // With no file, the domain is this node's own.
                            .oflags = O_CREAT};
  ibv_xrcd* const opened = ibv_open_xrcd(device->context(), &wanted);
  if (opened == nullptr) {
    return system_error("open an XRC domain on " + device->name());
  }
  return XrcDomain(opened, [device](ibv_xrcd* domain) { ibv_close_xrcd(domain); });
}

void Domain::sweep() {
  if (initiators_.size() + targets_.size() > 2 * entries_after_sweep_) {
    std::erase_if(initiators_, [](const auto& entry) {
      const Initiator& initiator = entry.second;
      return initiator.qp.expired() && initiator.connecting == nullptr && initiator.waiters.empty();
    });
    std::erase_if(targets_, [](const auto& entry) { return entry.second.qp.expired(); });
    entries_after_sweep_ = initiators_.size() + targets_.size();
  }
}

Domain::Initiator& Domain::initiator(const SrqGroup& srq_group, const SocketAddress& peer,
                                     unsigned lane_index) {
  return initiators_[{srq_group.queues().get(), peer.to_string(), lane_index}];
}

Status Domain::add_carrier(pmd::Request& request, const SocketAddress& peer) {
  auto setup = Setup::create(*this, request.port(), peer, request.route().lane_index);
  return setup ? request.add_carrier<XrcCarrier>(std::move(*setup)) : setup.error();
}

void Domain::on_request(verbs::CmId id, const pmd::Offer<CmTerms>& offer) {
  const CmTerms& terms = offer.terms;
  const SocketAddress from = SocketAddress(*rdma_get_peer_addr(id.get())).with_port(terms.port);
  IncomingRequest incoming{std::move(id), from, terms};
  if (const auto* const saved = incoming.is_sidr() ? saved_.find(key_of(incoming)) : nullptr) {
    send_answer(incoming, *saved);
  } else if (const Status found = find_target(incoming); !found) {
    // This comes first, since a ticket is good only once and the peer will need it to try again.
    refuse(incoming.id.get(), found.error());
  } else if (terms.reciprocal == 0) {
    if (const Status begun = begin_accepting(incoming, offer.ticket); !begun) {
      reject(incoming, begun.error());
    }
  } else if (const auto* const carrier = handshakes_.find<XrcCarrier>(terms.tag);
             carrier != nullptr && carrier->setup->awaits_reciprocal_from(from)) {
    carrier->setup->on_reciprocal(std::move(incoming));
  } else {
    reject(incoming, fail(Errc::unreachable, "no XRC connection is waiting with the tag {:#x}",
                          std::uint32_t{terms.tag}));
  }
}

/// A target that was cut off in the middle of a frame holds a worker's receive buffer. Destroying
/// it before the device has flushed that would lose the buffer for good.
QpRef Domain::hold_target(std::shared_ptr<ConnectedQp> qp, const SocketAddress& from) {
  constexpr auto receives_end_within = std::chrono::milliseconds(100);
  EventLoop& loop = local_.context.loop;
  QpRef held = make_qp_ref(
      std::move(qp), [&loop, inbox = loop.inbox(), weak = std::weak_ptr(draining_targets_),
                      receives_end_within](std::shared_ptr<ConnectedQp> stopped) {
        inbox->post([&loop, weak, receives_end_within, kept = std::move(stopped)] {
          if (const auto draining_targets = weak.lock()) {
            draining_targets->push_back(loop.after(
                receives_end_within, [list = draining_targets.get(), kept] { list->pop_front(); }));
          }
        });
      });
  targets_[held->pair().get()->qp_num] = {held, from};
  return held;
}

Status Domain::find_target(IncomingRequest& incoming) {
  if (!incoming.is_sidr()) {
    return {};
  }
  const std::uint32_t number = incoming.terms.target;
  const auto found = targets_.find(number);
  const bool is_theirs =
      found != targets_.end() && found->second.from.to_string() == incoming.from.to_string();
  incoming.target = is_theirs ? found->second.qp.lock() : nullptr;
  if (!incoming.target || incoming.target->stopped()) {
    return fail(unknown_target, "the peer has no XRC target {:#x} any more", number);
  }
  return {};
}

Status Domain::begin_accepting(IncomingRequest& incoming, Bytes ticket) {
  auto admission = handshakes_.admit(ticket);
  if (!admission) {
    return admission.error();
  }
  auto setup = Setup::create(*this, admission->port, incoming.from, incoming.terms.lane_index);
  if (const Status ready = setup ? (*setup)->reserve(incoming) : setup.error(); !ready) {
    return admission->refusal_for(ready.error());
  }
  const std::uint32_t token = (*setup)->token();
  const Buffer own_ticket = admission->ticket;
  auto on_done = [this, token, shown = Buffer(ticket.begin(), ticket.end()),
                  admitted = std::move(*admission)](pmd::MadeLane lane, Bytes) mutable {
    accepting_.erase(token);
    if (lane) {
      admitted.on_lane(std::move(*lane));
    } else if (const Errc code = lane.error().code();
               code == Errc::unreachable || code == Errc::no_memory) {
      handshakes_.keep(shown, std::move(admitted));  // It is too late to refuse, but notes follow.
    }
  };
  accepting_.add(token, std::move(*setup))
      ->accept(std::move(incoming), own_ticket, std::move(on_done));
  return {};
}

void Domain::answer_sidr(const IncomingRequest& incoming, Result<Buffer> answer) {
  send_answer(incoming, saved_.add(key_of(incoming), std::move(answer)));
}

void Domain::reject(const IncomingRequest& incoming, const Error& reason) {
  if (incoming.is_sidr()) {
    answer_sidr(incoming, reason);
  } else {
    refuse(incoming.id.get(), reason);
  }
}

}  // namespace railyard::ib::xrc
