#include "memory/registry.hpp"

namespace railyard {

Status Pins::add(unsigned rail, pmd::Registrar& registrar) {
  const std::lock_guard lock(mutex_);
  if (released_ || bytes_.empty()) {
    return {};
  }
  auto registration = registrar.register_memory(bytes_, rights_);
  if (!registration) {
    return registration.error();
  }
  pins_.push_front({rail, (*registration)->handle(), newest_, std::move(*registration)});
  newest_.store(&pins_.front(), std::memory_order_release);
  return {};
}

void Pins::release(unsigned rail) {
  const std::lock_guard lock(mutex_);
  for (Pin& pin : pins_) {
    if (pin.rail == rail) {
      pin.registration.reset();
    }
  }
}

void Pins::release_all() {
  const std::lock_guard lock(mutex_);
  released_ = true;
  for (Pin& pin : pins_) {
    pin.registration.reset();
  }
}

Result<std::shared_ptr<Pins>> Registry::pin(MutableBytes bytes, Rights rights) {
  auto pins = std::make_shared<Pins>(bytes, rights);
  std::unique_lock lock(mutex_);
  if (ranges_.size() > 2 * ranges_after_sweep_) {
    std::erase_if(ranges_, [](const auto& range) { return range.expired(); });
    ranges_after_sweep_ = ranges_.size();
  }
  ranges_.push_back(pins);
  const auto registrars = registrars_;
  lock.unlock();
  for (const auto& [rail, registrar] : registrars) {
    if (const Status added = pins->add(rail, *registrar); !added) {
      pins->release_all();
      return added.error();
    }
  }
  return pins;
}

Status Registry::add_rail(unsigned rail, const std::shared_ptr<pmd::Registrar>& registrar) {
  std::unique_lock lock(mutex_);
  registrars_[rail] = registrar;
  const auto ranges = ranges_;
  lock.unlock();
  Status status;
  for (const auto& range : ranges) {
    const auto pins = range.lock();
    if (const Status added = pins ? pins->add(rail, *registrar) : Status(); !added) {
      status = added;
    }
  }
  return status;
}

void Registry::remove_rail(unsigned rail) {
  std::unique_lock lock(mutex_);
  registrars_.erase(rail);
  const auto ranges = ranges_;
  lock.unlock();
  for (const auto& range : ranges) {
    if (const auto pins = range.lock()) {
      pins->release(rail);
    }
  }
}

}  // namespace railyard
