#include "common/service.hpp"

namespace railyard::apps {
namespace {

constexpr std::string_view probe_text = "Is this a railyardd?";

Status judge_echo(const Result<Bytes>& reply) {
  if (!reply && reply.error().outcome() != Outcome::delivered) {
    return reply.error();
  }
  return reply && as_text(*reply) == probe_text ? Status() : Error(Errc::unknown_handler);
}

}  // namespace

void serve_echo(const Worker& worker) {
  worker.on_call(echo_handler, [](const Message& request, Responder responder) {
    (void)responder.reply(request.payload());
  });
}

Result<OperationId> check_daemon(const Session& session, Deadline deadline, Completion on_done) {
  auto on_reply = [on_done = std::move(on_done)](const Result<Message>& reply) {
    on_done(judge_echo(reply ? Result<Bytes>(reply->payload()) : reply.error()));
  };
  return session.call(echo_handler, as_bytes(probe_text), std::move(on_reply), {deadline});
}

Status check_daemon_and_wait(const Session& session, Deadline deadline) {
  const auto reply = session.call_and_wait(echo_handler, as_bytes(probe_text), deadline);
  return judge_echo(reply ? Result<Bytes>(reply->bytes()) : reply.error());
}

}  // namespace railyard::apps
