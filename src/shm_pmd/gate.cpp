#include "shm_pmd/gate.hpp"

#include <bit>

namespace railyard::shm {

Gate::Gate(Mapping segment, Role role, std::weak_ptr<const Channel> channel)
    : segment_(std::move(segment)), role_(role), channel_(std::move(channel)) {}

bool Gate::withdraw(pmd::GroupMask groups) {
  for (pmd::GroupMask left = groups; left != 0; left &= left - 1) {
    ours().generations[static_cast<unsigned>(std::countr_zero(left))].fetch_add(1);
  }
  // A peer that sees what the owner writes next also sees the new generation.
  full_barrier();
  if ((groups >> pmd::lent_buffers_group & 1U) != 0) {
    advance_read(Reading::under_way, Reading::awaited);
  }
  return true;
}

void Gate::fence() {
  fenced_.store(true);
  for (auto& generation : ours().generations) {
    generation.fetch_or(fenced_bit);
  }
  full_barrier();
  advance_read(Reading::under_way, Reading::awaited);
  if (const auto channel = channel_.lock()) {
    channel->hang_up();
  }
}

}  // namespace railyard::shm
