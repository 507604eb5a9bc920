#include "efa_pmd/reserved_numbers.hpp"

namespace railyard::efa {
namespace {

// SRD keeps no order, so the news that a peer has stopped can overtake its last packets.
constexpr auto packet_lifetime = std::chrono::seconds(2);

}  // namespace

Reservation ReservedNumbers::reserve(std::uint32_t number) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Entry>& entry = entries_[number];
  if (!entry) {
    entry = std::make_shared<Entry>();
  }
  ++entry->holders;
  return {entry.get(), [entry](const void* /*same*/) {
            entry->free_at = after(packet_lifetime);
            --entry->holders;
          }};
}

bool ReservedNumbers::contains(std::uint32_t number) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(number);
  return found != entries_.end() &&
         (found->second->holders != 0 || Clock::now() < found->second->free_at.load());
}

}  // namespace railyard::efa
