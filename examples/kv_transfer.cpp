// Moves a prompt's KV cache from a prefill server to a decode server: 20,000 scattered pages, in
// one put with one notification. Both servers are in this process.
//
// kv_transfer [cuda:N] [node options]

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include <railyard/railyard.hpp>

namespace {

constexpr railyard::HandlerId reserve = 1;
constexpr railyard::HandlerId arrived = 2;

constexpr std::size_t page_size = 4096;
constexpr std::size_t cache_pages = 24'000;
constexpr std::size_t prompt_pages = 20'000;

/// Which page of a cache holds each page of the prompt.
using PageTable = std::array<std::uint32_t, prompt_pages>;
using Page = std::array<std::uint32_t, page_size / sizeof(std::uint32_t)>;

/// Where decode wants the prompt.
struct Reservation {
  railyard::Key cache;
  PageTable table{};
};

template <class T>
T check(railyard::Result<T> result) {
  if (!result) {
    std::cerr << "kv_transfer: " << result.error().message() << '\n';
    std::exit(1);
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

/// As a cache that has been in use for a while hands them out.
PageTable scattered_pages() {
  std::vector<std::uint32_t> pages(cache_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(std::random_device()()));
  PageTable table{};
  std::copy_n(pages.begin(), table.size(), table.begin());
  return table;
}

Page contents_of(std::size_t prompt_page) {
  Page page{};
  std::iota(page.begin(), page.end(), static_cast<std::uint32_t>(prompt_page * page.size()));
  return page;
}

// A model's kernels would write and read the caches. The CPU must not, if they are a GPU's.

void write_prompt(const railyard::Region& cache, const PageTable& table) {
  std::vector<Page> pages(cache_pages);
  for (std::size_t page = 0; page < prompt_pages; ++page) {
    pages[table[page]] = contents_of(page);
  }
  check(railyard::copy_memory(cache.bytes(), std::as_bytes(std::span(pages))));
}

std::size_t count_intact(const railyard::Region& cache, const PageTable& table) {
  std::vector<Page> pages(cache_pages);
  check(railyard::copy_memory(std::as_writable_bytes(std::span(pages)), cache.bytes()));
  std::size_t intact = 0;
  for (std::size_t page = 0; page < prompt_pages; ++page) {
    intact += pages[table[page]] == contents_of(page) ? 1U : 0U;
  }
  return intact;
}

/// The prefill side. It returns once decode has handled the notification.
void send_prompt(const railyard::Session& session, const railyard::Region& cache,
                 const PageTable& table) {
  const auto reply = check(session.call_and_wait(reserve, {}));
  Reservation theirs;
  std::memcpy(&theirs, reply.bytes().data(), std::min(sizeof(theirs), reply.bytes().size()));

  std::vector<railyard::Range> ranges(prompt_pages);
  for (std::size_t page = 0; page < prompt_pages; ++page) {
    ranges[page] = {.local = &cache,
                    .local_offset = table[page] * page_size,
                    .remote = &theirs.cache,
                    .remote_offset = theirs.table[page] * page_size,
                    .size = page_size};
  }
  // `.precondition = check(railyard::cuda::after_stream(stream))` would wait for the kernels.
  check(session.put(ranges, {.on_done = check<void>, .notify = {{.handler = arrived}}}));
  check(session.flush_and_wait());
}

}  // namespace

int main(int argc, char** argv) {
  std::string device;
  if (argc > 1 && argv[1][0] != '-') {
    device = *++argv;
    --argc;
  }
  const auto allocate_cache = [&](railyard::Node& node) {
    const std::size_t size = cache_pages * page_size;
    return check(device.empty() ? node.allocate(size) : node.allocate_on(device, size));
  };

  std::atomic<std::size_t> intact = 0;
  auto decode = check(railyard::Node::start(argc, argv));
  const railyard::Region decode_cache = allocate_cache(decode);
  const Reservation reservation{decode_cache.key(), scattered_pages()};
  check(decode.launch([&](const railyard::Worker& worker) {
    worker.on_call(reserve, [&](const railyard::Message&, railyard::Responder responder) {
      check(responder.reply(std::as_bytes(std::span(&reservation, 1))));
    });
    worker.on_message(arrived, [&](const railyard::Message&) {
      intact = count_intact(decode_cache, reservation.table);
    });
  }));

  auto prefill = check(railyard::Node::start(argc, argv));
  const railyard::Region prefill_cache = allocate_cache(prefill);
  const PageTable table = scattered_pages();
  write_prompt(prefill_cache, table);
  const auto worker = check(prefill.attach());
  const auto session = check(worker.connect(decode.address()));
  send_prompt(session, prefill_cache, table);

  std::cout << intact << " of " << prompt_pages << " pages arrived intact in "
            << (device.empty() ? "host" : device) << " memory (over " << session.info().driver
            << ")\n";
  return intact == prompt_pages ? 0 : 1;
}
