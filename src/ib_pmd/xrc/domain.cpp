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

auto key_of(const Visit& visit) {
  return std::tuple(visit.from.to_string(), visit.tag, visit.reciprocal, visit.target_number);
}

void send_answer(const Visit& visit, const Result<Buffer>& acceptance) {
  if (acceptance) {
    // If this fails, the request comes again or the set-up times out.
    std::ignore = accept_sidr(visit.id.get(), *Offer::decode(*acceptance));
  } else {
    refuse(visit.id.get(), acceptance.error());
  }
}

}  // namespace

Result<XrcDomain> Domain::open(const std::shared_ptr<verbs::Device>& device) {
  if ((device->limits().device_cap_flags & IBV_DEVICE_XRC) == 0) {
    return XrcDomain();
  }
  ibv_xrcd_init_attr wanted{.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                            .fd = -1,  // this node's own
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

Setup& Domain::add(Role role, std::shared_ptr<pmd::Port> port, Bay& bay,
                   const SocketAddress& peer) {
  sweep();
  const std::uint32_t token = next_token();
  return *(setups_[token] =
               std::make_shared<Setup>(*this, role, std::move(port), bay, peer, token));
}

void Domain::sweep() {
  if (initiators_.size() + targets_.size() > 2 * entries_after_sweep_) {
    std::erase_if(initiators_, [](const auto& entry) {
      const Initiator& initiator = entry.second;
      return initiator.share.expired() && initiator.maker == nullptr && initiator.line.empty();
    });
    std::erase_if(targets_, [](const auto& entry) { return entry.second.share.expired(); });
    entries_after_sweep_ = initiators_.size() + targets_.size();
  }
}

Domain::Initiator& Domain::initiator(const Bay& bay, const SocketAddress& peer) {
  return initiators_[{bay.queues().get(), peer.to_string()}];
}

std::unique_ptr<pmd::Attempt> Domain::connect(std::shared_ptr<pmd::Port> port,
                                              const SocketAddress& peer, Bytes ticket,
                                              OnConnection on_done) {
  const auto bay = static_cast<Port&>(*port).bay(Transport::xrc);
  if (!bay) {
    return doomed_attempt(local_->context.loop, bay.error(), std::move(on_done));
  }
  Setup& setup = add(Role::connector, std::move(port), **bay, peer);
  setup.connect(ticket, std::move(on_done));
  return std::make_unique<SetupAttempt>(setup);
}

void Domain::on_request(verbs::CmId id, const Offer& offer) {
  const SocketAddress from = SocketAddress(*rdma_get_peer_addr(id.get())).with_port(offer.port);
  Visit visit{std::move(id), from, offer.tag, offer.reciprocal, offer.mtu, offer.target, {}};
  if (const auto saved = saved_.find(key_of(visit)); visit.is_sidr() && saved != saved_.end()) {
    send_answer(visit, saved->second.acceptance);
    return;
  }
  // Before the ticket, which is good only once: the peer will try again with a new connection.
  auto target = target_of(visit);
  if (!target) {
    refuse(visit.id.get(), target.error());
    return;
  }
  visit.target = std::move(*target);
  if (!offer.reciprocal) {
    if (const Status begun = begin_accepting(visit, offer); !begun) {
      turn_away(visit, begun.error());
    }
  } else if (const auto found = setups_.find(offer.tag);
             found != setups_.end() && found->second->awaits_call_back_from(from)) {
    std::shared_ptr(found->second)->on_visit(std::move(visit));
  } else {
    turn_away(visit, fail(Errc::unreachable, "no XRC connection is waiting with the tag {:#x}",
                          offer.tag));
  }
}

/// A target that was cut off in the middle of a frame holds a worker's receive buffer. Destroying
/// it before the device has flushed that would lose the buffer for good.
Share Domain::share_target(std::shared_ptr<Link> link) {
  constexpr auto receives_end_within = std::chrono::milliseconds(100);
  EventLoop& loop = local_->context.loop;
  return share(std::move(link), [&loop, inbox = loop.inbox(), weak = std::weak_ptr(parting_),
                                 receives_end_within](std::shared_ptr<Link> stopped) {
    inbox->post([&loop, weak, receives_end_within, kept = std::move(stopped)] {
      if (const auto parting = weak.lock()) {
        parting->push_back(
            loop.after(receives_end_within, [list = parting.get(), kept] { list->pop_front(); }));
      }
    });
  });
}

Result<Share> Domain::target_of(const Visit& visit) {
  if (!visit.is_sidr()) {
    return Share();
  }
  const auto found = targets_.find(visit.target_number);
  const bool is_theirs =
      found != targets_.end() && found->second.from.to_string() == visit.from.to_string();
  Share target = is_theirs ? found->second.share.lock() : nullptr;
  if (!target || target->stopped()) {
    return fail(unknown_target, "the peer has no XRC target {:#x} any more", visit.target_number);
  }
  return target;
}

Status Domain::begin_accepting(Visit& visit, const Offer& offer) {
  auto admission = local_->context.admit(rail_, offer.ticket);
  const auto bay =
      admission ? static_cast<Port&>(*admission->port).bay(Transport::xrc) : admission.error();
  if (!bay) {
    return bay.error();
  }
  const auto setup = add(Role::acceptor, admission->port, **bay, visit.from).shared_from_this();
  setup->accept(std::move(visit), {offer.tag, offer.srq}, std::move(*admission));
  return {};
}

void Domain::answer_sidr(const Visit& visit, const Result<Offer>& answer) {
  const RequestKey key = key_of(visit);
  SavedAnswer saved{answer ? Result<Buffer>(answer->encode()) : answer.error(),
                    local_->context.loop.after(local_->context.connect_timeout,
                                               [this, key] { saved_.erase(key); })};
  send_answer(visit, saved.acceptance);
  saved_.insert_or_assign(key, std::move(saved));
}

void Domain::turn_away(const Visit& visit, const Error& reason) {
  if (visit.is_sidr()) {
    answer_sidr(visit, reason);
  } else {
    refuse(visit.id.get(), reason);
  }
}

}  // namespace railyard::ib::xrc
