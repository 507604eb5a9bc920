#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/nid.hpp"
#include "base/socket.hpp"
#include "slowpath/listener.hpp"

namespace railyard {

/// Serves `GET /metrics`, and waits for no client. The slow path owns it.
///
/// prometheus-cpp's own server would start threads, and ignore SIGPIPE for the whole process.
class MetricsEndpoint : Immovable {
 public:
  using Render = Function<std::string()>;

  static Result<std::unique_ptr<MetricsEndpoint>> open(EventLoop& loop, const Endpoint& place,
                                                       Render render);
  MetricsEndpoint(EventLoop& loop, Fd socket, Render render);

  [[nodiscard]] SocketAddress address() const;

 private:
  /// A client, which makes one request and is then closed.
  struct Scraper {
    Fd socket;
    std::string request;
    std::shared_ptr<const std::string> response;
    std::string_view unsent;
    Subscription watch;
    Subscription timer;
  };

  void on_accept(Fd socket);
  /// `read` and `write` return false once the scraper should be closed.
  bool read(Scraper& scraper);
  static bool write(Scraper& scraper);
  std::shared_ptr<const std::string> respond(std::string_view method, std::string_view target);

  EventLoop& loop_;
  Render render_;
  std::shared_ptr<const std::string> page_;
  Subscription page_expiry_;
  std::map<std::uint64_t, Scraper> scrapers_;  ///< oldest first
  std::uint64_t last_id_ = 0;
  Listener listener_;
};

}  // namespace railyard
