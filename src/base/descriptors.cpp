#include "base/descriptors.hpp"

#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "base/errors.hpp"

namespace railyard {

std::size_t descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur, INT_MAX);
}

void raise_descriptor_limit() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

Status check_spare_descriptors() {
  const std::size_t limit = descriptor_limit();
  const std::size_t spare = std::min<std::size_t>(limit / 8, 64);
  // The kernel gives out the lowest free number, so the highest go last.
  std::vector<pollfd> highest;
  for (std::size_t number = limit - 2 * spare; number < limit; ++number) {
    highest.push_back({.fd = static_cast<int>(number), .events = 0, .revents = 0});
  }
  if (::poll(highest.data(), highest.size(), 0) < 0 ||
      std::cmp_greater_equal(std::ranges::count(highest, POLLNVAL, &pollfd::revents), spare)) {
    return {};
  }
  return fail(Errc::peer_limit, "nearly all of its {} descriptors are in use; raise its ulimit -n",
              limit);
}

}  // namespace railyard
