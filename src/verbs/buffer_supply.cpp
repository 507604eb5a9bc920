#include "verbs/buffer_supply.hpp"

#include "base/cpu.hpp"
#include "base/log.hpp"
#include "verbs/memory.hpp"

namespace railyard::verbs {
namespace {

static_assert(pmd::standard_frame_size % cache_line == 0, "buffers lie back to back");

// What stood in the way, such as a large region, may have gone by then.
constexpr auto wait_after_refusal = std::chrono::seconds(1);

}  // namespace

Result<std::shared_ptr<BufferSupply>> BufferSupply::create(BufferSource source, unsigned first,
                                                           unsigned most) {
  auto supply = std::make_shared<BufferSupply>(std::move(source), most);
  supply->asked_for_ = std::min(first, most);
  if (const Status made = supply->register_up_to(supply->asked_for_); !made) {
    return made.error();
  }
  const ibv_mr& region = *supply->slabs_.front().region;
  supply->scratch_ = {.addr = reinterpret_cast<std::uintptr_t>(region.addr) + region.length - 1,
                      .length = 1,
                      .lkey = region.lkey};
  return supply;
}

[[gnu::noinline]] void BufferSupply::ask_for(unsigned count) {
  if (Clock::now() < ask_again_at_.load()) {
    return;
  }
  asked_for_ = count;
  source_.slow_path->post([weak = weak_from_this(), count] {
    if (const auto self = weak.lock(); self && count > self->registered_) {
      const Status grown = self->register_up_to(count);
      grown ? self->source_.waker->wake() : self->on_refused(grown.error());
    }
  });
}

Status BufferSupply::register_up_to(unsigned count) {
  const std::size_t end = (count - registered_) * source_.buffer_size;
  const std::size_t size = end + cache_line;  // The last line is scratch.
  auto memory = allocate_numa_memory(size, source_.numa_node, "an RDMA port's buffers");
  auto region = memory ? pin(*source_.device, {memory->get(), size}, Rights::none) : memory.error();
  if (!region) {
    return region.error();
  }
  const Slab& slab = slabs_.emplace_back(Slab{std::move(*memory), std::move(*region)});
  registered_ = count;
  const std::scoped_lock lock(mutex_);
  for (std::size_t offset = 0; offset < end; offset += source_.buffer_size) {
    new_.push_back({.addr = reinterpret_cast<std::uintptr_t>(slab.memory.get() + offset),
                    .length = static_cast<std::uint32_t>(source_.buffer_size),
                    .lkey = slab.region->lkey});
  }
  return {};
}

void BufferSupply::on_refused(const Error& reason) {
  if (ask_again_at_.exchange(after(wait_after_refusal)) == Deadline{}) {
    log(LogLevel::warning, "a busy port must make do with {} buffers, and may be slow: {}",
        registered_, reason.detail());
  }
  asked_for_ = registered_;
}

std::vector<ibv_sge> BufferSupply::take_new() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(new_, {});
}

}  // namespace railyard::verbs
