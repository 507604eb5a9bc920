#include "path_cache/cache.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "path_cache/port_cache.hpp"

namespace railyard::path_cache {
namespace {

// Only a rail hears a port's events, and nothing tells of new devices or new table servers.
constexpr Duration review_interval = std::chrono::seconds(2);

}  // namespace

Cache::Cache(EventLoop& loop, const CacheSettings& settings)
    : loop_(loop),
      settings_(settings),
      directory_(std::make_shared<Directory>(*this, loop.inbox())) {
  review(settings_.share);
}

Cache::~Cache() { directory_->close(); }

void Cache::on_need(const Gid& source) {
  need(source);
  review(false);
}

void Cache::on_failure(const Gid& source, const Gid& destination) {
  if (const auto found = ports_.find(source); found != ports_.end()) {
    found->second->on_failure(destination);
  }
}

void Cache::on_port_event(const std::string& port) { review(false, port); }

void Cache::need(const Gid& source) {
  if (!ports_.contains(source)) {
    if (settings_.paths_per_dest == 0 || ports_.size() == max_ports) {
      return;
    }
    ports_[source] = std::make_unique<PortCache>(loop_, settings_, source, [this] { publish(); });
  }
  ports_[source]->need();
}

void Cache::review(bool every_port, const std::string& port_with_event) {
  const bool any_watched =
      std::ranges::any_of(ports_, [](const auto& port) { return port.second->watches_port(); });
  if (settings_.paths_per_dest != 0 && (every_port || any_watched)) {
    const auto listed = list_ports();
    if (!listed && !std::exchange(warned_, true)) {
      log(LogLevel::warning, "the path cache sees no port: {}", listed.error().detail());
    }
    const std::vector<PortInfo> present = listed ? *listed : std::vector<PortInfo>();
    for (const PortInfo& port : every_port ? present : std::vector<PortInfo>()) {
      need(port.gid);
      shares_ports_ = settings_.share;
    }
    for (const auto& [source, cache] : ports_) {
      const auto port = std::ranges::find(present, source, &PortInfo::gid);
      const bool shown = port != present.end();
      cache->review(shown ? &*port : nullptr, shown && port->name() == port_with_event);
    }
  }
  publish();
  review_later();
}

void Cache::review_later() {
  if (next_review_ || settings_.paths_per_dest == 0 || (ports_.empty() && !shares_ports_)) {
    return;
  }
  next_review_ = loop_.after(review_interval, [this] {
    next_review_.reset();
    // Forget the unknown ports, each of which has said since the last review that it has no paths.
    std::erase_if(ports_, [](const auto& port) { return port.second->unknown(); });
    for (const auto& [source, cache] : ports_) {
      cache->rest();
    }
    review(settings_.share);
  });
}

void Cache::publish() {
  Directory::Listing listing{
      .lookup = settings_.lookup,
      .has_room = settings_.paths_per_dest != 0 && ports_.size() < max_ports};
  for (const auto& [source, cache] : ports_) {
    listing.entries.push_back(cache->entry());
  }
  directory_->publish(std::move(listing));
}

Status Cache::check(const PathCacheRequest& request) const {
  if (request.paths_per_dest > max_paths_per_dest) {
    return fail(Errc::bad_config, "paths-per-dest cannot be {}; give 0 to {}",
                *request.paths_per_dest, max_paths_per_dest);
  }
  if (request.lookup > PathLookup::random) {
    return fail(Errc::bad_config, "the node does not know that lookup; use least-used or random");
  }
  if (request.refresh && request.paths_per_dest.value_or(settings_.paths_per_dest) == 0) {
    return fail(Errc::invalid_argument, "the cache is off; set paths-per-dest to turn it on");
  }
  const auto uses_server = [](const auto& port) { return port.second->uses_server(); };
  if (request.refresh && !ports_.empty() && std::ranges::all_of(ports_, uses_server)) {
    return fail(Errc::invalid_argument,
                "this node borrows its paths from the host's railyardd; refresh that one");
  }
  return {};
}

void Cache::set_limit(unsigned paths_per_dest) {
  settings_.paths_per_dest = paths_per_dest;
  if (paths_per_dest == 0) {
    ports_.clear();
  }
  for (const auto& [source, cache] : ports_) {
    cache->on_limit_changed();
  }
}

Result<PathCacheReport> Cache::control(const PathCacheRequest& request) {
  if (const Status allowed = check(request); !allowed) {
    return allowed.error();
  }
  settings_.lookup = request.lookup.value_or(settings_.lookup);
  if (request.paths_per_dest) {
    set_limit(*request.paths_per_dest);
  }
  if (request.refresh || request.lookup || request.paths_per_dest) {
    review(request.refresh || settings_.share);
  }
  PathCacheReport report{.lookup = settings_.lookup, .paths_per_dest = settings_.paths_per_dest};
  for (const auto& [source, cache] : ports_) {
    if (request.refresh) {
      cache->refresh();
    }
    report.ports.push_back(cache->report(request.with_records));
  }
  return report;
}

}  // namespace railyard::path_cache
