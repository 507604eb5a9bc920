// Times the registration of 64 GiB of untouched memory by a node of eight workers, with one EFA and
// with all of them. It is meant for the device model, which need not have that much memory:
//
//   tools/vnic --fabric /tmp/fabric --host 0 --device efa:32 --untouched --page-time 190 --
//       registration_bench

#include <sys/mman.h>

#include <fmt/core.h>

#include <railyard/railyard.hpp>

#include "base/units.hpp"
#include "support/must.hpp"

namespace railyard::test {
namespace {

void measure(MutableBytes memory, std::string_view net) {
  Config config;
  must(config.set("no-auth", "true"));
  must(config.set("workers", "8"));
  must(config.set("net", net));
  Node node = must(Node::start(config));
  const Deadline start = Clock::now();
  const Region region = must(node.register_memory(memory));
  const std::chrono::duration<double> time = Clock::now() - start;
  fmt::print("{} on {} rails: {:.2f} s\n", format_size(memory.size()),
             must(node.status()).rails.size(), time.count());
}

}  // namespace
}  // namespace railyard::test

int main() try {
  constexpr std::size_t size = 64 * railyard::gib;
  void* const pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  for (const char* const net : {"efa0(efa_0;nid=large)", "efa0(;nid=large)"}) {
    railyard::test::measure({static_cast<std::byte*>(pages), size}, net);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
