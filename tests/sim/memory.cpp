#include "sim/memory.hpp"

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

void Memory::take_back(Window& window) {
  window.state = Window::State::revoking;
  if (window.region && world_.random.chance(70)) {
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
    copy_bytes(&window.bytes[page * window.page_size], content);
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
