#include "messages/open_calls.hpp"

#include <algorithm>

namespace railyard {

void OpenCalls::defer() {
  deferred_.insert(std::ranges::upper_bound(deferred_, *running_), *running_);
  deferred_count_.add();
  running_.reset();
}

bool OpenCalls::is_deferred(std::uint64_t call) const {
  return std::ranges::binary_search(deferred_, call);
}

bool OpenCalls::remove_deferred(std::uint64_t call) {
  const auto found = std::ranges::lower_bound(deferred_, call);
  if (found == deferred_.end() || *found != call) {
    return false;
  }
  deferred_.erase(found);
  deferred_count_.subtract();
  return true;
}

bool OpenCalls::answer_deferred(std::uint64_t call) {
  if (remove_deferred(call)) {
    return true;
  }
  const std::lock_guard lock(mutex_);
  abandoned_.erase(call);
  return false;
}

bool OpenCalls::abandon(std::uint64_t call) {
  if (!remove_deferred(call)) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  abandoned_.insert(call);
  return true;
}

bool OpenCalls::is_abandoned(std::uint64_t call) const {
  const std::lock_guard lock(mutex_);
  return abandoned_.contains(call);
}

void OpenCalls::clear() {
  deferred_count_.subtract(std::exchange(deferred_, {}).size());
  const std::lock_guard lock(mutex_);
  abandoned_.clear();
}

}  // namespace railyard
