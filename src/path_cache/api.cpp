// The public `Gid` and `PathCache`.

#include <arpa/inet.h>

#include "base/access.hpp"
#include "base/errors.hpp"
#include "base/text.hpp"
#include "path_cache/directory.hpp"

namespace railyard {
namespace {

path_cache::Directory& directory_of(const PathCache& cache) {
  return Access::shared<path_cache::Directory>(cache);
}

}  // namespace

Result<Gid> Gid::parse(std::string_view text) {
  Gid gid;
  if (::inet_pton(AF_INET6, printable(trim(text)).c_str(), gid.bytes.data()) != 1) {
    return fail(Errc::bad_config, "{} is not a GID; write it as `ibaddr` does, as in fe80::10:3",
                quote(text));
  }
  return gid;
}

std::string Gid::to_string() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

std::string_view to_string(PathLookup lookup) {
  return lookup == PathLookup::random ? "random" : "least-used";
}

std::string_view to_string(PathCacheReport::State state) {
  constexpr auto names =
      std::to_array<std::string_view>({"idle", "filling", "ready", "stale", "down", "failed"});
  const auto index = static_cast<std::size_t>(state);
  return index < names.size() ? names.at(index) : "unknown";
}

Result<PathRecord> PathCache::find(const Gid& source, const Gid& destination,
                                   std::uint16_t pkey) const {
  return directory_of(*this).find(source, destination, pkey);
}

Status PathCache::for_each(const Gid& source, const Gid& destination,
                           const Function<void(const PathRecord&)>& visit) const {
  return directory_of(*this).for_each(source, destination, visit);
}

void PathCache::report_failure(const PathRecord& path) const {
  directory_of(*this).report_failure(path);
}

}  // namespace railyard
