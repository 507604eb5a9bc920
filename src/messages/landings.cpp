#include "messages/landings.hpp"

#include <algorithm>
#include <bit>

#include "base/errors.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_landings = 1024;

}  // namespace

Result<std::unique_ptr<Landing>> Landings::take(const WorkerContext& worker, const Receiver& owner,
                                                std::size_t size) {
  const std::size_t capacity = std::bit_ceil(size);
  const auto found = std::ranges::find_if(kept_, [&](const auto& landing) {
    return &landing->owner == &owner && landing->block.all().size() == capacity &&
           landing->block.is_back();
  });
  if (found != kept_.end()) {
    std::unique_ptr<Landing> landing = std::move(*found);
    kept_.erase(found);
    return landing;
  }
  trim(worker.blocks()->receiving.limit);
  auto landing = std::make_unique<Landing>(owner, worker.blocks(), capacity);
  auto region =
      landing->block
          ? RegionCore::on_demand(worker.shared_memory(), landing->block.all(), Rights::write)
          : fail(Errc::no_memory, "no memory for a message of {}", format_size(size));
  if (!region) {
    return region.error();
  }
  landing->region = std::move(*region);
  return landing;
}

void Landings::keep(std::unique_ptr<Landing> landing) {
  // One that was filled in frames has no registration to save, and its key ends here.
  if (Access::core(landing->region)->registrations().was_lent()) {
    kept_.push_front(std::move(landing));
  }
}

void Landings::drop_all_of(const Receiver& owner) {
  kept_.remove_if([&](const auto& landing) { return &landing->owner == &owner; });
}

/// Drops the oldest. Those whose message is retained count against the budget itself.
void Landings::trim(std::size_t most_spare_bytes) {
  std::size_t count = 0;
  std::size_t spare_bytes = 0;
  kept_.remove_if([&](const auto& landing) {
    const bool spare = landing->block.is_back();
    spare_bytes += spare ? landing->block.all().size() : 0;
    return ++count >= most_landings || (spare && spare_bytes > most_spare_bytes);
  });
}

}  // namespace railyard
