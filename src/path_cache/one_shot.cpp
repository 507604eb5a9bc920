#include "path_cache/one_shot.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "path_cache/fetcher.hpp"
#include "path_cache/report.hpp"

namespace railyard::path_cache {
namespace {

Result<std::vector<PortInfo>> ports_named(const std::string& device) {
  const auto present = list_ports();
  if (!present) {
    return present.error();
  }
  std::vector<PortInfo> ports;
  std::vector<std::string> known;
  for (const PortInfo& port : *present) {
    known.push_back(port.name());
    if (device == port.device || device == port.name()) {
      ports.push_back(port);
    }
  }
  if (ports.empty()) {
    return fail(Errc::no_device,
                "there is no InfiniBand port {}; this machine has {}, and RoCE has no path records",
                quote(device), known.empty() ? "none" : join(known));
  }
  return ports;
}

Result<PathCacheReport::Port> fetch_table(const PortInfo& port, const CacheSettings& settings,
                                          Duration timeout) {
  const auto loop = EventLoop::create();
  auto umad = loop ? Umad::open(port) : loop.error();
  if (!umad) {
    return umad.error();
  }
  const Fetcher fetcher(**loop, settings, port, std::move(*umad), Fetcher::Reports::unwanted,
                        [] {});
  const Contents& contents = fetcher.contents();
  const Deadline deadline = (*loop)->now() + timeout;
  while (port.active && !contents.table && (*loop)->now() < deadline) {
    (*loop)->run_once(timeout);
  }
  if (port.active && !contents.table) {
    return fail(Errc::unreachable, "no table came within {}: {}", format_duration(timeout),
                contents.problem.empty() ? "the subnet administrator is slow or absent; check with "
                                           "`sminfo` that a subnet manager runs, or wait longer"
                                         : contents.problem);
  }
  PathCacheReport::Port report{.gid = port.gid};
  describe(contents, true, report);
  report.queries = report.table_queries = fetcher.updater().table_queries();
  return report;
}

}  // namespace

Result<PathCacheReport> fetch_paths(const std::string& device, const CacheSettings& settings,
                                    Duration timeout) {
  const auto ports = ports_named(device);
  if (!ports) {
    return ports.error();
  }
  PathCacheReport report{.lookup = settings.lookup, .paths_per_dest = settings.paths_per_dest};
  for (const PortInfo& port : *ports) {
    auto table = fetch_table(port, settings, timeout);
    if (!table) {
      return table.error();
    }
    report.ports.push_back(std::move(*table));
  }
  if (std::ranges::none_of(*ports, &PortInfo::active)) {
    return Error(Errc::unreachable, report.ports.front().problem);
  }
  return report;
}

}  // namespace railyard::path_cache
