// Moves prompts' KV caches from a prefill server to a decode server, layer by layer. Each server is
// a process. One request is aborted and its blocks are reused, and the prefill server crashes
// during another and is restarted. kv_transfer.py is the same in Python.
//
// kv_transfer [cuda:N] [node options]

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include <railyard/railyard.hpp>

namespace {

constexpr std::uint32_t layers = 40;
constexpr std::uint32_t cache_blocks = 600;
constexpr std::uint32_t prompt_blocks = 250;
constexpr std::size_t page_size = 4096;  // A page is one layer of one block.

/// A request has this tag, and the news that a layer has landed has its prompt's number.
constexpr railyard::Tag request_tag = 0;

using Blocks = std::span<const std::uint32_t>;
using Page = std::array<std::uint32_t, page_size / sizeof(std::uint32_t)>;

/// What befalls the prefill server half way through a request, for the sake of the example.
enum class Trouble : std::uint8_t { none, preempted, crash };

struct Request {
  railyard::Key lease;  ///< shows the prompt's pages end to end, a layer at a time
  std::uint32_t prompt = 0;
  Trouble trouble = Trouble::none;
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

railyard::Deadline patience() { return railyard::after(std::chrono::minutes(1)); }

Page contents_of(std::uint32_t prompt, std::uint32_t layer, std::uint32_t position) {
  Page page{};
  const std::uint32_t number = ((prompt * layers) + layer) * prompt_blocks + position;
  std::iota(page.begin(), page.end(), static_cast<std::uint32_t>(number * page.size()));
  return page;
}

/// A region for each layer, and one list of all their pages.
class Cache {
 public:
  Cache(railyard::Node& node, const std::string& device) : blocks_(cache_blocks) {
    const std::size_t size = cache_blocks * page_size;
    std::vector<railyard::PageRun> runs;
    for (railyard::Region& layer : layers_) {
      layer = check(device.empty() ? node.allocate(size) : node.allocate_on(device, size));
      runs.push_back({.region = &layer, .page_size = page_size, .count = cache_blocks});
    }
    pages_ = check(railyard::PageList::create(runs));
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::ranges::shuffle(blocks_, std::mt19937(std::random_device()()));
  }

  [[nodiscard]] const railyard::PageList& pages() const { return pages_; }
  /// Room for the first or second prompt, scattered as in a cache that has been in use for a while.
  [[nodiscard]] Blocks room(std::size_t which) const {
    return Blocks(blocks_).subspan(which * prompt_blocks, prompt_blocks);
  }

  // A model's kernels would write and read the cache. The CPU must not, if it is a GPU's.

  void compute(std::uint32_t prompt, std::uint32_t layer, Blocks blocks) const {
    std::vector<Page> pages(cache_blocks);
    for (std::uint32_t position = 0; position < prompt_blocks; ++position) {
      pages[blocks[position]] = contents_of(prompt, layer, position);
    }
    check(railyard::copy_memory(layers_[layer].bytes(), std::as_bytes(std::span(pages))));
  }

  [[nodiscard]] std::size_t count_intact(std::uint32_t prompt, Blocks blocks) const {
    std::vector<Page> pages(cache_blocks);
    std::size_t intact = 0;
    for (std::uint32_t layer = 0; layer < layers; ++layer) {
      check(
          railyard::copy_memory(std::as_writable_bytes(std::span(pages)), layers_[layer].bytes()));
      for (std::uint32_t position = 0; position < prompt_blocks; ++position) {
        intact += pages[blocks[position]] == contents_of(prompt, layer, position) ? 1U : 0U;
      }
    }
    return intact;
  }

 private:
  std::array<railyard::Region, layers> layers_;
  railyard::PageList pages_;
  std::vector<std::uint32_t> blocks_;
};

/// Where these blocks lie in the cache's list of pages, for the layers from `first` up to `end`.
std::vector<railyard::PageIndex> pages_of(Blocks blocks, std::uint32_t first, std::uint32_t end) {
  std::vector<railyard::PageIndex> pages;
  for (std::uint32_t layer = first; layer < end; ++layer) {
    for (const std::uint32_t block : blocks) {
      pages.push_back((layer * cache_blocks) + block);
    }
  }
  return pages;
}

/// Computes the layers from `first` up to `end`, and sends each as soon as it is ready.
void prefill(const Cache& cache, const railyard::Session& decoder, const Request& request,
             std::uint32_t first, std::uint32_t end) {
  const railyard::RemotePageRun run{
      .key = &request.lease, .page_size = page_size, .count = layers * prompt_blocks};
  const auto leased = check(railyard::RemotePageList::create({&run, 1}));
  std::vector<railyard::PageIndex> theirs(prompt_blocks);
  for (std::uint32_t layer = first; layer < end; ++layer) {
    cache.compute(request.prompt, layer, cache.room(0));
    const auto ours = pages_of(cache.room(0), layer, layer + 1);
    std::iota(theirs.begin(), theirs.end(), layer * prompt_blocks);
    // A put with the precondition `railyard::cuda::after_stream(stream)` would wait for kernels.
    railyard::Status sent = decoder.put_and_wait({&cache.pages(), ours, &leased, theirs});
    sent = sent ? decoder.send_tagged(request.prompt, {}) : sent;
    if (!sent) {
      std::cout << "prefill: dropped prompt " << request.prompt << " at layer " << layer << " ("
                << to_string(sent.error().code()) << ")\n";
      return;
    }
  }
}

/// Writes the server's address to `announce`, unless that is negative.
[[noreturn]] void run_prefill(const railyard::Config& config, const std::string& device,
                              int announce) {
  auto node = check(railyard::Node::start(config));
  const Cache cache(node, device);
  const auto worker = check(node.attach());
  if (announce >= 0 && ::write(announce, node.address().data(), node.address().size()) < 0) {
    std::exit(1);
  }
  std::optional<std::pair<railyard::Session, Request>> preempted;
  for (;;) {
    Request request;
    const auto envelope = check(worker.receive_and_wait(
        {.tag = request_tag}, std::as_writable_bytes(std::span(&request, 1))));
    prefill(cache, envelope.session, request, 0,
            request.trouble == Trouble::none ? layers : layers / 2);
    if (request.trouble == Trouble::crash) {
      std::ignore = std::raise(SIGKILL);
    } else if (request.trouble == Trouble::preempted) {
      preempted.emplace(envelope.session, request);
    } else if (const auto resumed = std::exchange(preempted, std::nullopt)) {
      // It has not heard that the request was aborted, and that the blocks are another prompt's.
      prefill(cache, resumed->first, resumed->second, layers / 2, layers);
    }
  }
}

/// Asks for a prompt's cache, and waits for `wanted` layers of it. However that ends, nothing
/// writes to the blocks afterwards.
railyard::Status fetch(const railyard::Worker& worker, const railyard::Session& session,
                       const Cache& cache, Blocks blocks, Request request,
                       std::uint32_t wanted = layers) {
  const auto lease =
      check(cache.pages().lease(pages_of(blocks, 0, layers), railyard::Rights::write));
  request.lease = lease.key();
  railyard::Status status = session.send_tagged(request_tag, std::as_bytes(std::span(&request, 1)));
  for (std::uint32_t layer = 0; status && layer < wanted; ++layer) {
    // A decoder could start on each layer as it lands.
    const auto landed =
        worker.receive_and_wait({.tag = request.prompt, .from = &session}, {}, patience());
    status = landed ? railyard::Status() : landed.error();
  }
  check(lease.revoke_and_wait());
  return status;
}

int run_decode(const railyard::Config& config, const std::string& device,
               const std::string& address) {
  auto node = check(railyard::Node::start(config));
  const Cache cache(node, device);
  const auto worker = check(node.attach());
  auto session = check(worker.connect(address));

  check(fetch(worker, session, cache, cache.room(0), {{}, 1, Trouble::preempted}, layers / 2));
  std::cout << "decode: aborted prompt 1, and gave its blocks to prompt 2\n";
  check(fetch(worker, session, cache, cache.room(0), {{}, 2}));

  if (const auto fetched = fetch(worker, session, cache, cache.room(1), {{}, 3, Trouble::crash});
      !fetched) {
    std::cout << "decode: prompt 3 failed (" << to_string(fetched.error().code())
              << "), so waiting for the prefill server\n";
    session = check(worker.connect(address, {.retry_until = patience()}));
    check(fetch(worker, session, cache, cache.room(1), {{}, 3}));
  }

  const std::size_t intact =
      cache.count_intact(2, cache.room(0)) + cache.count_intact(3, cache.room(1));
  const std::size_t total = std::size_t{2} * layers * prompt_blocks;
  std::cout << intact << " of " << total << " pages arrived intact in "
            << (device.empty() ? "host" : device) << " memory (over " << session.info().driver
            << ")\n";
  return intact == total ? 0 : 1;
}

/// The supervisor starts no node itself, so its forked children can. They end with it.
pid_t start_process(const railyard::Function<int()>& body) {
  const pid_t child = ::fork();
  if (child < 0) {
    check<void>(railyard::Error(railyard::Errc::system, "cannot start a process"));
  } else if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::exit(body());
  }
  return child;
}

}  // namespace

int main(int argc, char** argv) {
  std::string device;
  if (argc > 1 && argv[1][0] != '-') {
    device = *++argv;
    --argc;
  }
  auto config = check(railyard::Config::from_arguments(argc, argv));
  std::cout << std::unitbuf;
  const auto start_prefill = [&](int announce) {
    return start_process([&]() -> int { run_prefill(config, device, announce); });
  };

  std::array<int, 2> pipe{};
  if (::pipe(pipe.data()) != 0) {
    check<void>(railyard::Error(railyard::Errc::system, "cannot make a pipe"));
  }
  pid_t prefiller = start_prefill(pipe[1]);
  ::close(pipe[1]);
  std::array<char, 256> announced{};
  if (::read(pipe[0], announced.data(), announced.size() - 1) <= 0) {
    return 1;  // The server has said why.
  }
  const std::string address = announced.data();
  const pid_t decoder = start_process([&] { return run_decode(config, device, address); });

  int status = 0;
  if (::wait(&status) == prefiller) {
    check(config.set("listen", address));
    prefiller = start_prefill(-1);
    ::waitpid(decoder, &status, 0);
  }
  ::kill(prefiller, SIGKILL);
  ::waitpid(prefiller, nullptr, 0);
  return status == 0 ? 0 : 1;
}
