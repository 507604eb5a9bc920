#include "perf/server.hpp"

#include "perf/remote_client.hpp"

namespace railyard::perf {
namespace {

/// For all clients together: room for the largest test in both directions, and for others.
constexpr std::size_t memory_budget = 3 * gib;

Error unprepared() { return fail(Errc::protocol, "the session has no plan"); }

void run(const Message& request, Responder responder) {
  Side* const side = Side::of(request.session());
  const auto limit = decode_limit(request.payload());
  if (side == nullptr || !limit) {
    apps::refuse(responder, limit ? unprepared() : limit.error());
  } else {
    side->run_in_background(
        *limit, request.session(),
        [responder = std::move(responder)](const Result<RunTotals>& totals) mutable {
          apps::answer(responder, totals ? Result<Buffer>(encode(*totals)) : totals.error());
        });
  }
}

Result<Buffer> account(const Message& request) {
  const Side* const side = Side::of(request.session());
  const auto issued_by_client = decode_count(request.payload());
  if (side == nullptr || !issued_by_client) {
    return issued_by_client ? unprepared() : issued_by_client.error();
  }
  const auto faults = side->faults(*issued_by_client);
  return faults ? Result<Buffer>(encode(Account{side->issued(), *faults})) : faults.error();
}

}  // namespace

void Server::install(const Worker& worker) {
  apps::serve_echo(worker);
  Side::install(worker);
  worker.on_call(handler::prepare,
                 [this, index = worker.index()](const Message& request, Responder responder) {
                   apps::answer(responder, prepare(request, index));
                 });
  worker.on_call(handler::measure,
                 [this, index = worker.index()](const Message& request, Responder responder) {
                   measure_for(request, std::move(responder), index);
                 });
  worker.on_call(handler::run, run);
  worker.on_call(handler::account, [](const Message& request, Responder responder) {
    apps::answer(responder, account(request));
  });
}

Result<Buffer> Server::prepare(const Message& request, unsigned worker) {
  const Session& session = request.session();
  if (Side::of(session) != nullptr) {
    return fail(Errc::protocol, "the session has a plan already");
  }
  const auto setup = decode_setup(request.payload());
  if (!setup) {
    return setup.error();
  }
  const auto side = make_side(session, setup->plan, Role::server, setup->memory, worker);
  if (!side) {
    return side.error();
  }
  (*side)->set_remote_key(setup->key);
  return encode((*side)->key());
}

void Server::measure_for(const Message& controller, Responder responder, unsigned worker) {
  const auto request = decode_request(controller.payload());
  const auto session =
      request ? node_.worker(worker).connect(request->peer, {.worker = request->peer_worker})
              : request.error();
  const auto side = session
                        ? make_side(*session, request->plan, Role::client, request->memory, worker)
                        : session.error();
  if (side) {
    run_remote_client(*request, *session, controller.session(), std::move(responder));
  } else {
    apps::refuse(responder, side.error());
  }
}

/// This is slow, but runs on the worker so that the buffers lie on its NUMA node.
Result<Side*> Server::make_side(const Session& session, const Plan& plan, Role role,
                                const Location& memory, unsigned worker) {
  const std::size_t bytes = Side::footprint(plan, role);
  const std::size_t used_by_others = bytes_in_use_->fetch_add(bytes);
  const std::shared_ptr<Side> side(new Side(plan, role, node_.worker(worker), session),
                                   [in_use = bytes_in_use_, bytes](const Side* done) {
                                     delete done;
                                     *in_use -= bytes;
                                   });
  if (used_by_others + bytes > memory_budget) {
    return fail(Errc::no_memory,
                "the test needs {}, and others hold {} of the {} set aside for tests; wait for "
                "them, or lower --size or --depth",
                format_size(bytes), format_size(used_by_others), format_size(memory_budget));
  }
  if (auto allocated = side->allocate(node_, memory); !allocated) {
    return allocated.error();
  }
  if (const Status up = session.status(); !up) {
    return up.error();  // it would not keep the side
  }
  session.set_user_data(side);
  return side.get();
}

}  // namespace railyard::perf
