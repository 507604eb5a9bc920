#include "monitor/metrics_endpoint.hpp"

#include <algorithm>
#include <array>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "discovery/own_address.hpp"

namespace railyard {
namespace {

constexpr std::size_t most_scrapers = 16;
constexpr std::size_t longest_http_request = 16 * kib;
constexpr auto scraper_timeout = std::chrono::seconds(30);
// A page is served for this many times as long as it took to make. So however fast anyone asks,
// making pages takes a twentieth of the slow path at most.
constexpr int page_lifetime_factor = 20;

std::shared_ptr<const std::string> http_response(std::string_view status, std::string_view body) {
  return std::make_shared<const std::string>(
      fmt::format("HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                  "Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
                  status, body.size(), body));
}

}  // namespace

Result<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::open(EventLoop& loop,
                                                               const Endpoint& place,
                                                               Render render) {
  auto socket = listen_at(place);
  if (!socket) {
    return fail(socket.error().code(), "metrics: {}", socket.error().detail());
  }
  return std::make_unique<MetricsEndpoint>(loop, std::move(*socket), std::move(render));
}

MetricsEndpoint::MetricsEndpoint(EventLoop& loop, Fd socket, Render render)
    : loop_(loop),
      render_(std::move(render)),
      listener_(loop, std::move(socket), [this](Fd client) { on_accept(std::move(client)); }) {}

SocketAddress MetricsEndpoint::address() const {
  return SocketAddress::local_of(listener_.socket());
}

void MetricsEndpoint::on_accept(Fd socket) {
  if (scrapers_.size() == most_scrapers) {
    // A client that has not even asked goes first, so that silent ones cannot cut a scrape short.
    const auto silent =
        std::ranges::find_if(scrapers_, [](const auto& one) { return one.second.unsent.empty(); });
    scrapers_.erase(silent != scrapers_.end() ? silent : scrapers_.begin());
  }
  const std::uint64_t id = ++last_id_;
  Scraper& scraper = scrapers_[id];
  scraper.socket = std::move(socket);
  scraper.watch = loop_.watch(scraper.socket.get(), EPOLLIN, [this, id, &scraper](std::uint32_t) {
    if (!(scraper.unsent.empty() ? read(scraper) : write(scraper))) {
      scrapers_.erase(id);
    }
  });
  scraper.timer = loop_.after(scraper_timeout, [this, id] { scrapers_.erase(id); });
}

bool MetricsEndpoint::read(Scraper& scraper) {
  std::array<char, longest_http_request> room;
  const ssize_t count = ::recv(scraper.socket.get(), room.data(), room.size(), 0);
  if (count <= 0) {
    return count < 0 && errno == EAGAIN;
  }
  std::string& request = scraper.request;
  request.append(room.data(), static_cast<std::size_t>(count));
  if (scraper.response) {
    return request.size() <= 4 * longest_http_request;
  }
  const bool whole = std::min(request.find("\n\r\n"), request.find("\n\n")) < longest_http_request;
  if (!whole && request.size() < longest_http_request) {
    return true;
  }
  const auto words = split(std::string_view(request).substr(0, request.find('\n')), ' ');
  const bool is_http = whole && words.size() == 3 && words[2].starts_with("HTTP/1.");
  scraper.response =
      is_http ? respond(words[0], words[1])
              : http_response("400 Bad Request", "Ask with HTTP/1.1, in 16 KiB at most.\n");
  scraper.unsent = *scraper.response;
  if (words[0] == "HEAD") {
    scraper.unsent = scraper.unsent.substr(0, scraper.unsent.find("\r\n\r\n") + 4);
  }
  scraper.watch.change(EPOLLOUT);
  return true;
}

bool MetricsEndpoint::write(Scraper& scraper) {
  const ssize_t count =
      ::send(scraper.socket.get(), scraper.unsent.data(), scraper.unsent.size(), MSG_NOSIGNAL);
  if (count < 0) {
    return errno == EAGAIN;
  }
  scraper.unsent.remove_prefix(static_cast<std::size_t>(count));
  if (scraper.unsent.empty()) {
    // The scraper closes first: a close with input unread is a reset, which may lose the response.
    ::shutdown(scraper.socket.get(), SHUT_WR);
    scraper.watch.change(EPOLLIN);
  }
  return true;
}

std::shared_ptr<const std::string> MetricsEndpoint::respond(std::string_view method,
                                                            std::string_view target) {
  if (method != "GET" && method != "HEAD") {
    return http_response("405 Method Not Allowed", "Use GET.\n");
  }
  if (target.substr(0, target.find('?')) != "/metrics") {
    return http_response("404 Not Found", "The metrics are at /metrics.\n");
  }
  if (!page_) {
    const Deadline begun = Clock::now();
    page_ = http_response("200 OK", render_());
    page_expiry_ =
        loop_.after(page_lifetime_factor * (Clock::now() - begun), [this] { page_.reset(); });
  }
  return page_;
}

}  // namespace railyard
