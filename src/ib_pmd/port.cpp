#include "ib_pmd/port.hpp"

namespace railyard::ib {

Result<std::shared_ptr<Port>> Port::create(Queues::Spec spec) {
  auto waker = verbs::Waker::create();
  if (!waker) {
    return waker.error();
  }
  spec.waker = std::move(*waker);
  auto port = std::make_shared<Port>(std::move(spec));
  if (const auto only = port->spec_.xrc ? nullptr : port->srq_group(Transport::rc); !only) {
    return only.error();
  }
  return port;
}

Result<SrqGroup*> Port::srq_group(Transport transport) {
  const auto index = static_cast<std::size_t>(transport);
  if (!srq_groups_[index]) {
    Queues::Spec spec = spec_;
    spec.xrc = transport == Transport::xrc ? spec.xrc : nullptr;
    auto made = SrqGroup::create(spec);
    if (!made) {
      return made.error();
    }
    srq_groups_[index] = std::move(*made);
    opened_[index] = srq_groups_[index].get();
    spec_.waker->wake();
  }
  return srq_groups_[index].get();
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  const Transport transport = own->qp().pair().is_shared() ? Transport::xrc : Transport::rc;
  return opened_[static_cast<std::size_t>(transport)].load()->attach(std::move(own), user);
}

std::size_t Port::poll(Deadline now) {
  std::size_t work = 0;
  if (spec_.waker->woken()) [[unlikely]] {
    work += check_state(now);
  }
#pragma GCC unroll 2
  for (SrqGroup* const srq_group : polled_) {
    work += srq_group != nullptr ? srq_group->poll(now) : 0;
  }
  return work;
}

[[gnu::noinline]] std::size_t Port::check_state(Deadline now) {
  spec_.waker->acknowledge();
  std::size_t work = 0;
  for (std::size_t index = 0; index < polled_.size(); ++index) {
    polled_[index] = opened_[index];
    work += polled_[index] != nullptr ? polled_[index]->check_state(now) : 0;
  }
  return work;
}

bool Port::prepare_wait() {
  spec_.waker->clear_fd();
  return std::ranges::all_of(polled_,
                             [](SrqGroup* srq_group) {
                               return srq_group == nullptr || srq_group->prepare_wait();
                             }) &&
         !spec_.waker->woken();
}

std::uint64_t Port::stray_frames() const {
  std::uint64_t count = 0;
  for (const SrqGroup* const srq_group : opened_) {
    count += srq_group != nullptr ? srq_group->stray_frames() : 0;
  }
  return count;
}

}  // namespace railyard::ib
