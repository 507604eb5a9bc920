#include "monitor/control_socket.hpp"

#include <bit>

#include <railyard/config.hpp>
#include <railyard/status.hpp>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"
#include "path_cache/report.hpp"

namespace railyard {
namespace {

constexpr std::string_view status_request = "status";
constexpr std::string_view config_request = "config";
constexpr std::string_view change_request = "rails";
constexpr std::size_t longest_request = 64 * kib;
constexpr std::size_t most_clients = 32;
constexpr auto status_timeout = std::chrono::seconds(10);
// A removal waits for the node's peer-timeout, and an addition for its regions to be registered.
constexpr auto rails_timeout = std::chrono::minutes(10);

Buffer encode(const RailChange& change) {
  return Encoder()
      .append(as_bytes(change_request))
      .put(change.kind)
      .put_text(change.rails)
      .put(change.value)
      .put(std::bit_cast<std::uint64_t>(change.share))
      .put(change.delay.count())
      .put(change.duration.count())
      .take();
}

std::optional<RailChange> decode_change(Bytes request) {
  Decoder decoder(request);
  const bool is_change = as_text(decoder.take(change_request.size())) == change_request;
  RailChange change{.kind = decoder.get<RailChange::Kind>(),
                    .rails = decoder.get_text(),
                    .value = decoder.get<unsigned>(),
                    .share = std::bit_cast<double>(decoder.get<std::uint64_t>()),
                    .delay = Duration(decoder.get<Duration::rep>()),
                    .duration = Duration(decoder.get<Duration::rep>())};
  return is_change && decoder.ok() ? std::optional(std::move(change)) : std::nullopt;
}

Result<std::string> ask(Fd socket, std::string_view name, Bytes request, Duration longest_wait) {
  const auto loop = EventLoop::create();
  if (!loop) {
    return loop.error();
  }
  std::optional<Result<std::string>> answer;
  const auto on_silence = [&] {
    answer = fail(Errc::unreachable, "node {} did not answer; it may be stopped", quote(name));
  };
  Channel channel(**loop, std::move(socket), 256 * mib,
                  {[&](Bytes message) { answer = std::string(as_text(message)); },
                   [&](const Error&) { on_silence(); }});
  channel.send(request);
  const Subscription timer = (*loop)->after(longest_wait, on_silence);
  while (!answer) {
    (*loop)->run_once(longest_wait);
  }
  return *answer;
}

Result<std::string> ask(std::string_view name, Bytes request, Duration longest_wait) {
  auto socket = connect_for_control(name, after(longest_wait));
  return socket ? ask(std::move(*socket), name, request, longest_wait) : socket.error();
}

}  // namespace

Result<std::unique_ptr<ControlSocket>> ControlSocket::open(EventLoop& loop,
                                                           const std::string& node_name,
                                                           Services services) {
  auto socket = listen_for_control(node_name);
  if (!socket) {
    return socket.error();
  }
  return std::make_unique<ControlSocket>(loop, std::move(*socket), std::move(services));
}

ControlSocket::ControlSocket(EventLoop& loop, Fd socket, Services services)
    : loop_(loop),
      services_(std::move(services)),
      listener_(loop, std::move(socket), [this](Fd client) { on_accept(std::move(client)); }) {}

void ControlSocket::on_accept(Fd socket) {
  if (!is_trusted(socket)) {
    return;
  }
  std::erase_if(clients_, [](const auto& client) { return !client.second->socket(); });
  if (clients_.size() == most_clients) {
    clients_.erase(clients_.begin());
  }
  const std::uint64_t id = ++last_id_;
  clients_[id] = std::make_unique<Channel>(
      loop_, std::move(socket), longest_request,
      Channel::Callbacks{[this, id](Bytes request) { on_request(id, request); },
                         [](const Error&) {}});
}

void ControlSocket::on_request(std::uint64_t client, Bytes request) {
  if (as_text(request) == status_request) {
    clients_.at(client)->send(as_bytes(services_.status()));
  } else if (as_text(request) == config_request) {
    clients_.at(client)->send(as_bytes(services_.config()));
  } else if (const auto change = decode_change(request)) {
    // The answer is empty, or an error's code and text.
    services_.change_rails(*change, [this, client](const Status& status) {
      Encoder answer;
      if (!status) {
        answer.put(status.error().code()).append(as_bytes(status.error().detail()));
      }
      if (clients_.contains(client)) {
        clients_.at(client)->send(answer.bytes());
      }
    });
  } else if (const auto paths = path_cache::decode_request(request)) {
    clients_.at(client)->send(path_cache::encode_report(services_.paths(*paths)));
  } else {
    clients_.at(client)->close();
  }
}

Result<std::string> query_status(std::string_view name) {
  return ask(name, as_bytes(status_request), status_timeout);
}

std::vector<LocalNode> query_local_nodes() {
  // Stopped nodes must neither hide the others nor hold the list up for long.
  constexpr auto patience_with_one = std::chrono::seconds(2);
  const Deadline deadline = after(status_timeout);
  std::vector<LocalNode> nodes;
  visit_local_nodes([&](LocalNode node, Fd socket) {
    const Duration wait = std::min<Duration>(patience_with_one, deadline - Clock::now());
    if (socket && wait > Duration{}) {
      node.status = ask(std::move(socket), node.name, as_bytes(status_request), wait).value_or("");
    }
    nodes.push_back(std::move(node));
  });
  return nodes;
}

Result<std::string> query_config(std::string_view name) {
  return ask(name, as_bytes(config_request), status_timeout);
}

Result<PathCacheReport> control_path_cache(std::string_view name, const PathCacheRequest& request) {
  const auto answer = ask(name, path_cache::encode_request(request), status_timeout);
  return answer ? path_cache::decode_report(as_bytes(*answer)) : answer.error();
}

Status change_rails(std::string_view name, const RailChange& change) {
  const Buffer request = encode(change);
  if (request.size() > longest_request) {
    return fail(Errc::too_large, "the rails are named in more than {}; make several changes",
                format_size(longest_request));
  }
  // A live node answers a status at once, so a stuck one is found before the long wait.
  auto answer = query_status(name);
  answer = answer ? ask(name, request, rails_timeout) : answer;
  if (!answer) {
    return answer.error();
  }
  return answer->empty() ? Status()
                         : Error(errc_from_wire(static_cast<unsigned char>(answer->front())),
                                 answer->substr(1));
}

}  // namespace railyard
