#include "sim/memory.hpp"

#include <numeric>

#include "memory/lease.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t content_starts = 256 * kib;

/// Random, but with no byte that a scribble has.
Bytes noise() {
  static const Buffer bytes = [] {
    Buffer made(content_starts + Memory::largest_content);
    Random random(0);
    for (std::byte& byte : made) {
      byte = static_cast<std::byte>(random.below(static_cast<std::size_t>(Scribble::handed_back)));
    }
    return made;
  }();
  return bytes;
}

}  // namespace

Memory::Memory(World& world, Process& process, MutableBytes arena)
    : world_(world),
      process_(process),
      arena_(arena),
      next_content_(static_cast<std::size_t>(process.name())),
      region_(
          or_throw(RegionCore::register_memory(process.worker.memory, arena, Rights::read_write))) {
}

Bytes Memory::fresh_content(std::size_t size) {
  // An even step: one side starts at odd places, and the other at even ones.
  next_content_ = (next_content_ + 14) % content_starts;
  return noise().subspan(next_content_, size);
}

MutableBytes Memory::take(std::size_t size) {
  if (size > arena_.size() - used_) {
    throw std::length_error("the simulator's arena is too small");
  }
  return arena_.subspan(std::exchange(used_, used_ + size), size);
}

MutableBytes Memory::copy_of(Bytes content) {
  const MutableBytes copy = take(content.size());
  copy_bytes(copy.data(), content);
  return copy;
}

void Memory::scribble(MutableBytes bytes, Scribble with) {
  if (!bytes.empty()) {
    std::memset(bytes.data(), static_cast<int>(with), bytes.size());
    scribbled_.emplace_back(bytes, with);
  }
}

Window& Memory::open_window(std::size_t pages, std::size_t page_size, unsigned keys) {
  Window& window = windows.emplace_back(windows.size(), page_size);
  const Bytes content = fresh_content(pages * page_size);
  window.last_seen = window.bytes = copy_of(content);
  for (std::size_t page = 0; page < pages; ++page) {
    window.pages.push_back({&content[page * page_size]});
  }
  if (world_.random.chance(30)) {
    window.region = or_throw(
        RegionCore::register_memory(process_.worker.memory, window.bytes, Rights::read_write));
    window.keys.push_back(window.region.key());
  }
  while (window.keys.size() < keys) {
    window.keys.push_back(or_throw(
        window.region
            ? window.region.issue_key(0, content.size(), Rights::read_write)
            : region_.issue_key(offset_of(window.bytes), content.size(), Rights::read_write)));
  }
  window.incarnation = process_.worker.memory->incarnation;
  return window;
}

Window& Memory::open_lease(std::size_t pages, std::size_t page_size) {
  Window& window = windows.emplace_back(windows.size(), page_size);
  window.last_seen = window.bytes = take((pages + 1) * page_size);
  window.region = or_throw(
      RegionCore::register_memory(process_.worker.memory, window.bytes, Rights::read_write));
  window.slots.resize(pages + 1);
  std::iota(window.slots.begin(), window.slots.end(), 0);
  for (std::size_t swaps = world_.random.between(1, pages); swaps != 0; --swaps) {
    const std::size_t one = world_.random.below(pages + 1);
    std::swap(window.slots[one], window.slots[world_.random.below(pages + 1)]);
  }
  scribble(window.bytes.subspan(window.offset_of(pages), page_size), Scribble::revoked);
  std::vector<PageIndex> indices;
  window.pages.resize(pages);
  for (std::size_t page = 0; page < pages; ++page) {
    rewrite(window, page);
    const std::size_t run = page == 0 || world_.random.chance(30) ? 0 : 1;
    indices.push_back(static_cast<PageIndex>(run * (pages + 1) + window.slots[page]));
  }
  const std::array runs = {PageRun{&window.region, 0, page_size, pages + 1},
                           PageRun{&region_, offset_of(window.bytes), page_size, pages + 1}};
  window.lease = or_throw(or_throw(PageList::create(runs)).lease(indices, Rights::read_write));
  window.keys.push_back(window.lease.key());
  window.incarnation = process_.worker.memory->incarnation;
  return window;
}

Tally& Memory::open_tally() {
  constexpr std::size_t size = sizeof(std::uint64_t);
  Tally& tally = tallies.emplace_back();
  tally.number = tallies.size() - 1;
  take(round_up(used_, size) - used_);
  tally.last_seen = tally.bytes = take(size);
  store(tally.bytes.data(), std::uint64_t{0});
  tally.keys.push_back(
      or_throw(region_.issue_key(offset_of(tally.bytes), size, Rights::read_write)));
  tally.incarnation = process_.worker.memory->incarnation;
  return tally;
}

void Memory::take_back_lease(Window& window) {
  world_.trace("{} takes back the lease of window {}", process_.name(), window.number);
  world_.count(Seen::revoked_leases);
  if (world_.random.chance(30)) {
    window.region = {};
  }
  if (world_.random.chance(20)) {
    window.lease = {};
    on_revoked(window);
  } else {
    Access::core(window.lease)->revoke([this, &window] { on_revoked(window); });
  }
}

void Memory::take_back(Window& window) {
  window.state = Window::State::revoking;
  if (window.lease) {
    take_back_lease(window);
  } else if (window.region && world_.random.chance(70)) {
    world_.trace("{} deregisters window {}", process_.name(), window.number);
    world_.count(Seen::deregistrations);
    window.region = {};
    on_revoked(window);
  } else {
    world_.trace("{} revokes window {}", process_.name(), window.number);
    world_.count(Seen::revocations);
    revoke(window, 0);
  }
}

void Memory::revoke(Window& window, std::size_t first_key) {
  const Region& region = window.region ? window.region : region_;
  or_throw(region.revoke(window.keys[first_key], [this, &window, next = first_key + 1] {
    next == window.keys.size() ? on_revoked(window) : revoke(window, next);
  }));
}

void Memory::on_revoked(Window& window) {
  world_.trace("{} has window {} back", process_.name(), window.number);
  window.state = Window::State::revoked;
  window.last_seen = copy_of(window.bytes);
  scribble(window.bytes, Scribble::revoked);
}

void Memory::rewrite(Window& window, std::size_t page) {
  if (window.state != Window::State::revoked) {
    const Bytes content = fresh_content(window.page_size);
    copy_bytes(&window.bytes[window.offset_of(page)], content);
    window.pages[page].content = content.data();
  }
}

void Memory::check_page(const Window& window, std::size_t page) const {
  const std::byte* const content = window.pages[page].content;
  const Bytes bytes = window.page_bytes(page);
  world_.require(
      content != nullptr || std::memchr(bytes.data(), static_cast<int>(Scribble::handed_back),
                                        bytes.size()) == nullptr,
      "promise 4: page {} of {}'s window {} has bytes that were written to a put's source after it "
      "was handed back",
      page, process_.name(), window.number);
  world_.require(content == nullptr || same(bytes, {content, window.page_size}),
                 "promise 3: page {} of {}'s window {} was written by a put that had ended", page,
                 process_.name(), window.number);
}

void Memory::check_tallies() const {
  for (const Tally& tally : tallies) {
    const auto value = load<std::uint64_t>(tally.last_seen.data());
    world_.require(value >= tally.least && value <= tally.most,
                   "promise 7: {}'s tally {} is {}, and not from {} to {}", process_.name(),
                   tally.number, value, tally.least, tally.most);
  }
}

void Memory::check_all() const {
  for (const auto& [bytes, with] : scribbled_) {
    world_.require(is_scribble(bytes, with), "promise 4: {}'s memory was written after {}",
                   process_.name(),
                   with == Scribble::revoked ? "its key was revoked" : "it was handed back");
  }
  for (const Window& window : windows) {
    for (std::size_t page = 0; page < window.pages.size(); ++page) {
      if (!window.pages[page].busy) {
        check_page(window, page);
      }
    }
  }
}

}  // namespace railyard::sim
