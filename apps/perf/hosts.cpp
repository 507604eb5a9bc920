#include "perf/hosts.hpp"

#include <set>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/nid.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::perf {

Result<std::vector<std::string>> read_hosts(const std::string& path) {
  const auto file = read_small_file(path, 4 * mib);
  if (!file) {
    return fail(Errc::bad_config, "--hosts: {}; check the path", file.error().detail());
  }
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  std::string text = file->substr(file->starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
  std::ranges::replace(text, '\r', text.find('\n') == std::string::npos ? '\n' : ' ');

  std::vector<std::string> hosts;
  std::set<std::string> seen;
  std::size_t number = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    // An MPI host file has words such as `slots=4` after the name, and PBS repeats names.
    const std::string_view host = line.substr(0, line.find_first_of("# \t"));
    if (host.empty()) {
      continue;
    }
    const auto endpoint = Endpoint::parse_peer(host);
    if (!endpoint) {
      return fail(Errc::bad_config, "{}:{}: {}", path, number, endpoint.error().detail());
    }
    if (seen.insert(endpoint->to_string()).second) {
      hosts.emplace_back(host);
    }
    if (hosts.size() > most_hosts) {
      return fail(Errc::bad_config, "{} has more than {} hosts; divide it", path, most_hosts);
    }
  }
  if (hosts.size() < 2) {
    return fail(Errc::bad_config, "{} must name two hosts or more, each on a line of its own",
                path);
  }
  return hosts;
}

}  // namespace railyard::perf
