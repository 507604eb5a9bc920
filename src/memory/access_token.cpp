#include "memory/access_token.hpp"

#include <algorithm>
#include <thread>

#include "memory/region.hpp"
#include "pmd/same_host.hpp"

namespace railyard {
namespace {

template <class T>
void add_once(std::vector<std::weak_ptr<T>>& known, const std::shared_ptr<T>& added) {
  const auto is_same = [&](const std::weak_ptr<T>& other) {
    return !other.owner_before(added) && !added.owner_before(other);
  };
  if (added && std::ranges::none_of(known, is_same)) {
    std::erase_if(known, [](const std::weak_ptr<T>& other) { return other.expired(); });
    known.push_back(added);
  }
}

void shut_out(pmd::Gate& gate, Deadline give_up) {
  if (!gate.withdraw(mask_of(lent_buffers_group))) {
    gate.fence_both_ways();
  }
  if (pmd::LentReads* const reads = gate.lent_reads()) {
    while (reads->is_being_read() && Clock::now() < give_up) {
      std::this_thread::sleep_for(pmd::read_review_interval);
    }
    reads->disown_read();
  }
}

}  // namespace

bool AccessToken::begin() {
  State expected = State::offered;
  return state_.compare_exchange_strong(expected, State::begun) || expected == State::begun;
}

void AccessToken::share_with(const std::shared_ptr<pmd::Gate>& gate) {
  const std::lock_guard lock(mutex_);
  add_once(gates_, gate);
}

void AccessToken::share_with(const std::shared_ptr<Device>& device) {
  const std::lock_guard lock(mutex_);
  add_once(devices_, device);
}

bool AccessToken::end(const MemoryDomain& domain) {
  const bool begun = state_.exchange(State::ended) == State::begun;
  ++domain.ended_tokens;
  domain.keys->await_readers();
  const std::lock_guard lock(mutex_);
  const Deadline give_up = after(domain.fence_timeout);
  for (const auto& known : gates_) {
    if (const auto gate = known.lock()) {
      shut_out(*gate, give_up);
    }
  }
  for (const auto& known : devices_) {
    if (const auto device = known.lock()) {
      device->drain();
    }
  }
  return begun;
}

}  // namespace railyard
