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
    obstacle_.clear();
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
  if (needed_ && !borrower_ && !lender_) {
    borrow();
  }
  if (needed_ && !borrower_) {
    fetch();
  }
  announce();
}

void PortCache::borrow() {
  borrower_ = Borrower::open(loop_, settings_, source_, [this] { on_borrower_changed(); });
}

void PortCache::on_borrower_changed() {
  if (!borrower_->status()) {
    after_borrower_ = loop_.after({}, [this] { drop_borrower(); });
    return;
  }
  stop_fetching();
  obstacle_.clear();
  announce();
}

void PortCache::drop_borrower() {
  const Error reason = borrower_->status().error();
  complain(reason.code() == Errc::peer_lost ? LogLevel::info : LogLevel::warning,
           fmt::format("not using the host's cache of paths from {}: {}", source_.to_string(),
                       reason.detail()));
  const bool had_table = borrows();
  borrower_.reset();
  if (had_table) {
    // The lender may only be restarting, so its borrowers do not all turn to the SA at once.
    needed_ = false;
  } else {
    fetch();
  }
  announce();
}

void PortCache::fetch() {
  if (!port_) {
    obstacle_ = fmt::format("no InfiniBand port of this host has the GID {}; `ibstat` lists them",
                            source_.to_string());
    return;
  }
  if (!fetcher_) {
    auto umad = Umad::open(*port_);
    if (!umad) {
      obstacle_ = umad.error().detail();
      // It is usual for an application, whose connections then ask the SA themselves.
      complain(settings_.share ? LogLevel::warning : LogLevel::info, obstacle_);
      return;
    }
    obstacle_.clear();
    fetcher_ = std::make_unique<Fetcher>(loop_, settings_, *port_, std::move(*umad),
                                         Fetcher::Reports::wanted, [this] { announce(); });
  }
  if (settings_.share && !lender_) {
    lend();
  }
}

void PortCache::lend() {
  auto listener = listen_local(lending_socket(::geteuid(), source_), SOCK_SEQPACKET);
  if (!listener) {
    const bool taken = listener.error().code() == Errc::in_use;
    complain(LogLevel::warning,
             fmt::format("cannot share the paths of {}: {}", port_->name(),
                         taken ? "another process has the socket; `ss -xlp` names it"
                               : listener.error().detail()));
    return;
  }
  lender_ = std::make_unique<Lender>(loop_, std::move(*listener),
                                     [this](const Gid& destination) { on_failure(destination); });
}

void PortCache::stop_fetching() {
  if (fetcher_) {
    earlier_queries_ += fetcher_->updater().queries();
    earlier_table_queries_ += fetcher_->updater().table_queries();
  }
  lender_.reset();
  fetcher_.reset();
}

void PortCache::refresh() {
  if (fetcher_) {
    fetcher_->refresh();
  }
}

void PortCache::on_limit_changed() {
  refresh();
  if (borrower_) {
    // It has kept no more than the old limit, and a new one gets the whole table.
    after_borrower_.reset();
    borrow();
  }
}

void PortCache::on_failure(const Gid& destination) {
  if (fetcher_) {
    fetcher_->recheck(destination);
  } else if (borrower_) {
    borrower_->report_failure(destination);
  }
}

void PortCache::announce() {
  if (fetcher_) {
    const Contents& now = fetcher_->contents();
    // A port that was never cabled is no news.
    const std::string problem = now.state == PathCacheReport::State::down ? "" : now.problem;
    if (!problem.empty() && problem != logged_problem_) {
      log(LogLevel::warning, "{}. The path cache keeps trying", problem);
    } else if (now.state == PathCacheReport::State::ready && !logged_problem_.empty()) {
      log(LogLevel::warning, "the subnet administrator answers {} again", now.device);
    }
    logged_problem_ = problem;
    if (lender_) {
      lender_->lend(now);
    }
  }
  on_change_();
}

/// Each only once, since reviews keep meeting the same.
void PortCache::complain(LogLevel level, const std::string& complaint) {
  if (complaints_.insert(complaint).second) {
    log(level, "{}", complaint);
  }
}

Contents PortCache::contents() const {
  using State = PathCacheReport::State;
  if (borrows()) {
    return *borrower_->contents();
  }
  if (fetcher_) {
    return fetcher_->contents();
  }
  const State waiting = needed_ ? State::filling : State::idle;
  return {obstacle_.empty() ? waiting : State::failed, port_ ? port_->name() : "", obstacle_};
}

Directory::Entry PortCache::entry() const {
  Contents now = contents();
  return {source_, needed_ ? now.state : PathCacheReport::State::idle, std::move(now.table),
          tally_};
}

PathCacheReport::Port PortCache::report(bool with_records) const {
  PathCacheReport::Port port{.gid = source_,
                             .borrowed = borrows(),
                             .hits = tally_->hits,
                             .misses = tally_->misses,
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
