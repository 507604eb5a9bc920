#include "ib_pmd/port.hpp"

namespace railyard::ib {

Result<std::shared_ptr<Port>> Port::create(Queues::Spec spec) {
  auto bell = Bell::create();
  if (!bell) {
    return bell.error();
  }
  spec.bell = std::move(*bell);
  auto port = std::make_shared<Port>(std::move(spec));
  if (const auto only = port->spec_.xrc ? nullptr : port->bay(Transport::rc); !only) {
    return only.error();
  }
  return port;
}

Result<Bay*> Port::bay(Transport transport) {
  const auto index = static_cast<std::size_t>(transport);
  if (!bays_[index]) {
    Queues::Spec spec = spec_;
    spec.xrc = transport == Transport::xrc ? spec.xrc : nullptr;
    auto made = Bay::create(spec);
    if (!made) {
      return made.error();
    }
    bays_[index] = std::move(*made);
    opened_[index] = bays_[index].get();
    spec_.bell->ring();
  }
  return bays_[index].get();
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  std::unique_ptr<Lane> own(static_cast<Lane*>(lane.release()));
  const Transport transport = own->link().pair().is_shared() ? Transport::xrc : Transport::rc;
  return opened_[static_cast<std::size_t>(transport)].load()->attach(std::move(own), user);
}

std::size_t Port::review(Deadline now) {
  spec_.bell->answer();
  std::size_t work = 0;
  for (std::size_t index = 0; index < polled_.size(); ++index) {
    polled_[index] = opened_[index];
    work += polled_[index] != nullptr ? polled_[index]->review(now) : 0;
  }
  return work;
}

bool Port::prepare_wait() {
  spec_.bell->clear_fd();
  return std::ranges::all_of(polled_,
                             [](Bay* bay) { return bay == nullptr || bay->prepare_wait(); }) &&
         !spec_.bell->rung();
}

std::uint64_t Port::stray_frames() const {
  std::uint64_t count = 0;
  for (const Bay* const bay : opened_) {
    count += bay != nullptr ? bay->stray_frames() : 0;
  }
  return count;
}

}  // namespace railyard::ib
