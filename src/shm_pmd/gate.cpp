#include "shm_pmd/gate.hpp"

#include <bit>

namespace railyard::shm {

Gate::Gate(Mapping segment, Role role, std::weak_ptr<const Channel> channel)
    : segment_(std::move(segment)), role_(role), channel_(std::move(channel)) {}

bool Gate::withdraw(pmd::GroupMask groups) {
  for (; groups != 0; groups &= groups - 1) {
    ours().generations[static_cast<unsigned>(std::countr_zero(groups))].fetch_add(1);
  }
  // A peer that sees what the owner writes next also sees the new generation.
  full_barrier();
  return true;
}

void Gate::fence() {
  fenced_.store(true);
  for (auto& generation : ours().generations) {
    generation.fetch_or(fenced_bit);
  }
  full_barrier();
  if (const auto channel = channel_.lock()) {
    channel->hang_up();
  }
}

}  // namespace railyard::shm
