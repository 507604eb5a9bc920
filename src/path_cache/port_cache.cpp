#include "path_cache/port_cache.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/socket.hpp"
#include "path_cache/report.hpp"

namespace railyard::path_cache {

PortCache::PortCache(EventLoop& loop, const CacheSettings& settings, const Gid& source,
                     Function<void()> on_change)
    : loop_(loop), settings_(settings), source_(source), on_change_(std::move(on_change)) {}

void PortCache::need() {
  if (!std::exchange(needed_, true)) {
    open_error_.clear();
  }
}

void PortCache::review(const PortInfo* port, bool event) {
  if (fetcher_ && (port == nullptr || port->name() != port_->name() || fetcher_->broken())) {
    stop_fetching();
  }
  port_ = port != nullptr ? std::optional(*port) : std::nullopt;
  if (fetcher_) {
    fetcher_->on_port(*port_, event);
  }
  if (needed_ && !client_ && !server_) {
    connect_to_server();
  }
  if (needed_ && !client_) {
    fetch();
  }
  announce();
}

void PortCache::connect_to_server() {
  client_ = TableClient::open(loop_, settings_, source_, [this] { on_client_changed(); });
}

void PortCache::on_client_changed() {
  if (!client_->status()) {
    after_client_ = loop_.after({}, [this] { drop_client(); });
    return;
  }
  stop_fetching();
  open_error_.clear();
  announce();
}

void PortCache::drop_client() {
  const Error reason = client_->status().error();
  log_once(reason.code() == Errc::peer_lost ? LogLevel::info : LogLevel::warning,
           fmt::format("not using the host's cache of paths from {}: {}", source_.to_string(),
                       reason.detail()));
  const bool had_table = uses_server();
  client_.reset();
  if (had_table) {
    // The server may only be restarting, so its clients do not all turn to the SA at once.
    needed_ = false;
  } else {
    fetch();
  }
  announce();
}

void PortCache::fetch() {
  if (!port_) {
    open_error_ = fmt::format("no InfiniBand port of this host has the GID {}; `ibstat` lists them",
                              source_.to_string());
    return;
  }
  if (!fetcher_) {
    auto umad = Umad::open(*port_);
    if (!umad) {
      open_error_ = umad.error().detail();
      // This is usual for an application, whose connections then ask the SA themselves.
      log_once(settings_.share ? LogLevel::warning : LogLevel::info, open_error_);
      return;
    }
    open_error_.clear();
    fetcher_ = std::make_unique<Fetcher>(loop_, settings_, *port_, std::move(*umad),
                                         Fetcher::Reports::wanted, [this] { announce(); });
  }
  if (settings_.share && !server_) {
    share();
  }
}

void PortCache::share() {
  auto listener = listen_local(server_socket_name(::geteuid(), source_), SOCK_SEQPACKET);
  if (!listener) {
    const bool taken = listener.error().code() == Errc::in_use;
    log_once(LogLevel::warning,
             fmt::format("cannot share the paths of {}: {}", port_->name(),
                         taken ? "another process has the socket; `ss -xlp` names it"
                               : listener.error().detail()));
    return;
  }
  server_ = std::make_unique<TableServer>(
      loop_, std::move(*listener), [this](const Gid& destination) { on_failure(destination); });
}

void PortCache::stop_fetching() {
  if (fetcher_) {
    earlier_queries_ += fetcher_->updater().queries();
    earlier_table_queries_ += fetcher_->updater().table_queries();
  }
  server_.reset();
  fetcher_.reset();
}

void PortCache::refresh() {
  if (fetcher_) {
    fetcher_->refresh();
  }
}

void PortCache::on_limit_changed() {
  refresh();
  if (client_) {
    // The client has kept no more paths than the old limit, and a new one gets the whole table.
    after_client_.reset();
    connect_to_server();
  }
}

void PortCache::on_failure(const Gid& destination) {
  if (fetcher_) {
    fetcher_->recheck(destination);
  } else if (client_) {
    client_->report_failure(destination);
  }
}

void PortCache::announce() {
  if (fetcher_) {
    const Contents& now = fetcher_->contents();
    // A port that was never cabled is not worth a log line.
    const std::string problem = now.state == PathCacheReport::State::down ? "" : now.problem;
    if (!problem.empty() && problem != logged_problem_) {
      log(LogLevel::warning, "{}. The path cache keeps trying", problem);
    } else if (now.state == PathCacheReport::State::ready && !logged_problem_.empty()) {
      log(LogLevel::warning, "the subnet administrator answers {} again", now.device);
    }
    logged_problem_ = problem;
    if (server_) {
      server_->share(now);
    }
  }
  on_change_();
}

/// Each text is logged only once, since every review meets the same problems.
void PortCache::log_once(LogLevel level, const std::string& text) {
  if (logged_.insert(text).second) {
    log(level, "{}", text);
  }
}

Contents PortCache::contents() const {
  using State = PathCacheReport::State;
  if (uses_server()) {
    return *client_->contents();
  }
  if (fetcher_) {
    return fetcher_->contents();
  }
  const State waiting = needed_ ? State::filling : State::idle;
  return {open_error_.empty() ? waiting : State::failed, port_ ? port_->name() : "", open_error_};
}

Directory::Entry PortCache::entry() const {
  Contents now = contents();
  return {source_, needed_ ? now.state : PathCacheReport::State::idle, std::move(now.table),
          counters_};
}

PathCacheReport::Port PortCache::report(bool with_records) const {
  PathCacheReport::Port port{.gid = source_,
                             .borrowed = uses_server(),
                             .hits = counters_->hits,
                             .misses = counters_->misses,
                             .queries = earlier_queries_,
                             .table_queries = earlier_table_queries_};
  describe(contents(), with_records, port);
  port.refreshing = port.state == PathCacheReport::State::filling;
  if (fetcher_) {
    const Updater& updater = fetcher_->updater();
    port.subscribed = updater.subscribed();
    port.refreshing = updater.refreshing();
    port.queries += updater.queries();
    port.table_queries += updater.table_queries();
  }
  return port;
}

}  // namespace railyard::path_cache
