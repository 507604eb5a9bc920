#include "memory/pinning_threads.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "base/units.hpp"
#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard {
namespace {

/// A thread inherits its creator's memory policy, but the default one follows the thread's own CPU.
void prefer_pages_on(unsigned numa_node) {
  constexpr unsigned word_bits = 64;
  std::array<std::uint64_t, 16> nodes{};
  int policy = MPOL_DEFAULT;
  if (::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) == 0 &&
      policy == MPOL_DEFAULT) {
    nodes.at(numa_node / word_bits) = std::uint64_t{1} << (numa_node % word_bits);
    ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes.data(), nodes.size() * word_bits);
  }
}

}  // namespace

bool is_worth_threads(std::size_t size, std::size_t nics) {
  // The command itself takes about as long as this many bytes of pages do.
  constexpr std::size_t cost_of_command = 256 * kib;
  return nics > 1 && size + cost_of_command >= 4 * mib / nics;
}

void run_on_pinning_threads(std::size_t count, const Function<void(std::size_t)>& task) {
  unsigned numa_node = 0;
  ::getcpu(nullptr, &numa_node);
  std::vector<std::jthread> threads;
  for (std::size_t index = 0; index < count; ++index) {
    const auto run = [&task, index, numa_node] {
      prefer_pages_on(numa_node);
      task(index);
    };
    auto thread = index + 1 < count ? start_thread("railyard-pin", library_cpus(), run)
                                    : Error(Errc::try_again);
    if (thread) {
      threads.push_back(std::move(*thread));
    } else {
      task(index);
    }
  }
}

}  // namespace railyard
