#include "ib_pmd/xrc/domain.hpp"

#include <fcntl.h>

#include "base/errors.hpp"

namespace railyard::ib::xrc {
namespace {

class SetupAttempt final : public pmd::Attempt {
 public:
  explicit SetupAttempt(Setup& setup) : setup_(setup.weak_from_this()) {}
  ~SetupAttempt() override {  // NOLINT(bugprone-exception-escape): it has an owner here
    if (const auto setup = setup_.lock()) {
      setup->give_up();
    }
  }

 private:
  std::weak_ptr<Setup> setup_;
};

auto key_of(const IncomingRequest& incoming) {
  return std::tuple(incoming.from.to_string(), incoming.tag, incoming.reciprocal,
                    incoming.target_number);
}

void send_answer(const IncomingRequest& incoming, const Result<Buffer>& acceptance) {
  if (acceptance) {
    // If this fails, the request comes again or the set-up times out.
    std::ignore = accept_sidr(incoming.id.get(), *Offer::decode(*acceptance));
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

Domain::~Domain() {  // NOLINT(bugprone-exception-escape): each has an owner here
  while (!setups_.empty()) {
    std::shared_ptr(setups_.begin()->second)->give_up();
  }
}

Setup& Domain::add(Role role, std::shared_ptr<pmd::Port> port, SrqGroup& srq_group,
                   const SocketAddress& peer, unsigned lane_index) {
  sweep();
  const std::uint32_t token = next_token();
  return *(setups_[token] = std::make_shared<Setup>(*this, role, std::move(port), srq_group, peer,
                                                    lane_index, token));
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

std::unique_ptr<pmd::Attempt> Domain::connect(std::shared_ptr<pmd::Port> port,
                                              const SocketAddress& peer, unsigned lane_index,
                                              Bytes ticket, OnConnection on_done) {
  const auto srq_group = static_cast<Port&>(*port).srq_group(Transport::xrc);
  if (!srq_group) {
    return failed_attempt(local_->context.loop, srq_group.error(), std::move(on_done));
  }
  Setup& setup = add(Role::connector, std::move(port), **srq_group, peer, lane_index);
  setup.connect(ticket, std::move(on_done));
  return std::make_unique<SetupAttempt>(setup);
}

void Domain::on_request(verbs::CmId id, const Offer& offer) {
  const SocketAddress from = SocketAddress(*rdma_get_peer_addr(id.get())).with_port(offer.port);
  IncomingRequest incoming{std::move(id), from,         offer.tag, offer.reciprocal,
                           offer.mtu,     offer.target, {}};
  if (const auto saved = saved_.find(key_of(incoming));
      incoming.is_sidr() && saved != saved_.end()) {
    send_answer(incoming, saved->second.acceptance);
    return;
  }
  // Check the target first, since a ticket is good only once and the peer will need it to try
  // again.
  auto target = target_of(incoming);
  if (!target) {
    refuse(incoming.id.get(), target.error());
    return;
  }
  incoming.target = std::move(*target);
  if (!offer.reciprocal) {
    if (const Status begun = begin_accepting(incoming, offer); !begun) {
      reject(incoming, begun.error());
    }
  } else if (const auto found = setups_.find(offer.tag);
             found != setups_.end() && found->second->awaits_reciprocal_from(from)) {
    std::shared_ptr(found->second)->on_incoming(std::move(incoming));
  } else {
    reject(incoming,
           fail(Errc::unreachable, "no XRC connection is waiting with the tag {:#x}", offer.tag));
  }
}

/// A target that was cut off in the middle of a frame holds a worker's receive buffer. Destroying
/// it before the device has flushed that would lose the buffer for good.
QpRef Domain::hold_target(std::shared_ptr<ConnectedQp> qp) {
  constexpr auto receives_end_within = std::chrono::milliseconds(100);
  EventLoop& loop = local_->context.loop;
  return make_qp_ref(
      std::move(qp), [&loop, inbox = loop.inbox(), weak = std::weak_ptr(draining_targets_),
                      receives_end_within](std::shared_ptr<ConnectedQp> stopped) {
        inbox->post([&loop, weak, receives_end_within, kept = std::move(stopped)] {
          if (const auto draining_targets = weak.lock()) {
            draining_targets->push_back(loop.after(
                receives_end_within, [list = draining_targets.get(), kept] { list->pop_front(); }));
          }
        });
      });
}

Result<QpRef> Domain::target_of(const IncomingRequest& incoming) {
  if (!incoming.is_sidr()) {
    return QpRef();
  }
  const auto found = targets_.find(incoming.target_number);
  const bool is_theirs =
      found != targets_.end() && found->second.from.to_string() == incoming.from.to_string();
  QpRef target = is_theirs ? found->second.qp.lock() : nullptr;
  if (!target || target->stopped()) {
    return fail(unknown_target, "the peer has no XRC target {:#x} any more",
                incoming.target_number);
  }
  return target;
}

Status Domain::begin_accepting(IncomingRequest& incoming, const Offer& offer) {
  auto admission = local_->context.admit(rail_, offer.ticket);
  const auto srq_group = admission ? static_cast<Port&>(*admission->port).srq_group(Transport::xrc)
                                   : admission.error();
  if (!srq_group) {
    return srq_group.error();
  }
  const auto setup =
      add(Role::acceptor, admission->port, **srq_group, incoming.from, offer.lane_index)
          .shared_from_this();
  setup->accept(std::move(incoming), offer, std::move(*admission));
  return {};
}

void Domain::answer_sidr(const IncomingRequest& incoming, const Result<Offer>& answer) {
  const RequestKey key = key_of(incoming);
  SavedAnswer saved{answer ? Result<Buffer>(answer->encode()) : answer.error(),
                    local_->context.loop.after(local_->context.connect_timeout,
                                               [this, key] { saved_.erase(key); })};
  send_answer(incoming, saved.acceptance);
  saved_.insert_or_assign(key, std::move(saved));
}

void Domain::reject(const IncomingRequest& incoming, const Error& reason) {
  if (incoming.is_sidr()) {
    answer_sidr(incoming, reason);
  } else {
    refuse(incoming.id.get(), reason);
  }
}

}  // namespace railyard::ib::xrc
