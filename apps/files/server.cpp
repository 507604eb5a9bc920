#include "files/server.hpp"

namespace railyard::files {
namespace {

/// Bounds the threads, the descriptors and the memory that one worker's clients hold.
constexpr long max_clients = 256;
/// A reply can reach a client before its ticket is given back, hence the margin.
constexpr long max_request_tickets = 2 * max_requests;

}  // namespace

struct Server::Client {
  Client(const Exports& exports, Ticket own)
      : ticket(std::move(own)),
        end([&exports](const Begin& begin) { return exports.locate(begin); }) {}

  Ticket ticket;
  Ticket request_ticket = std::make_shared<const bool>();
  CopyEnd end;
};

void Server::install(const Worker& worker) {
  apps::serve_echo(worker);
  for (HandlerId id = handler::begin; id <= handler::finish; ++id) {
    worker.on_call(id, [this, id](const Message& request, Responder responder) {
      on_request(id, request, std::move(responder));
    });
  }
  worker.on_session([this](const Session& session, SessionEvent event) {
    if (event == SessionEvent::down) {
      forget(session);
    }
  });
}

/// Null if there are too many.
Server::Client* Server::client_of(const Session& session) {
  if (!clients_.contains(session) && client_ticket_.use_count() <= max_clients) {
    clients_.emplace(session, std::make_shared<Client>(exports_, client_ticket_));
  }
  const auto found = clients_.find(session);
  return found == clients_.end() ? nullptr : found->second.get();
}

void Server::on_request(HandlerId handler, const Message& request, Responder responder) {
  Client* const client = client_of(request.session());
  if (client == nullptr || client->request_ticket.use_count() > max_request_tickets) {
    apps::refuse(responder, fail(Errc::in_use, "too many copies are under way; try again later"));
    return;
  }
  auto packet = retain(request);
  if (!packet) {
    apps::refuse(responder, packet.error());
    return;
  }
  auto on_reply = [responder = std::move(responder),
                   ticket = client->request_ticket](const Result<Packet>& reply) mutable {
    const Result<OperationId> sent =
        reply ? responder.reply(reply->bytes,
                                {.on_done = [owner = reply->owner, ticket](const Status&) {}})
              : reply.error();
    if (!sent) {
      apps::refuse(responder, sent.error());
    }
  };
  client->end.call(handler, std::move(*packet), std::move(on_reply));
}

void Server::forget(const Session& session) {
  if (auto entry = clients_.extract(session)) {
    entry.mapped()->end.abandon();
    reaper_.submit([client = std::move(entry.mapped())] {});
  }
}

}  // namespace railyard::files
