#include "efa_pmd/door.hpp"

#include <algorithm>

namespace railyard::efa {
namespace {

constexpr unsigned wanted_door_depth = 512;

}  // namespace

Door::Door(std::shared_ptr<const Nic> nic, std::shared_ptr<Mailroom> mailroom)
    : nic_(std::move(nic)),
      mailroom_(std::move(mailroom)),
      depth_(std::min(wanted_door_depth, nic_->most_sends)) {}

Result<QueueAddress> Door::show(Pass& pass) {
  const std::scoped_lock lock(mutex_);
  if (const Status opened = pass.revoked ? Error(Errc::closed) : open(); !opened) {
    return opened.error();
  }
  pass.shown = generation_;
  return srd_->address();
}

bool Door::revoke(Pass& pass) {
  const std::scoped_lock lock(mutex_);
  pass.revoked = true;
  return pass.shown == generation_;
}

void Door::fence(Pass& pass, bool both_ways) {
  const std::scoped_lock lock(mutex_);
  pass.revoked = true;
  if (pass.shown == generation_ || pass.pulled == generation_ ||
      (both_ways && pass.posted == generation_)) {
    replace();
  }
}

void Door::shut() {
  const std::scoped_lock lock(mutex_);
  shut_ = true;
  retire();
}

Status Door::open() {
  if (shut_) {
    return Error(Errc::closed);
  }
  if (!srd_) {
    auto made = Srd::create(nic_, {.sends = depth_, .copies = true});
    if (Status watched = made ? mailroom_->watch((*made)->fd()) : made.error(); !watched) {
      return watched;
    }
    srd_ = std::move(*made);
  }
  return {};
}

void Door::replace() {
  // The old one goes last, or the new one would get its number. If there is no room for both, the
  // next use tries again.
  const auto old = retire();
  std::ignore = open();
}

std::unique_ptr<Srd> Door::retire() {
  ++generation_;
  if (srd_) {
    mailroom_->forget(srd_->fd());
  }
  return std::move(srd_);
}

}  // namespace railyard::efa
