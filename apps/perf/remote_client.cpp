#include "perf/remote_client.hpp"

#include <memory>

#include "perf/client.hpp"
#include "perf/side.hpp"

namespace railyard::perf {
namespace {

/// Its callbacks own it. The steps are those of `measure`, which must not run inside a poll.
class RemoteClient : public std::enable_shared_from_this<RemoteClient>, Immovable {
 public:
  RemoteClient(Request request, Session session, Session controller, Responder responder)
      : request_(std::move(request)),
        session_(std::move(session)),
        controller_(std::move(controller)),
        responder_(std::move(responder)) {}

  /// A session that goes down drops its side, and with it the callback of a run.
  ~RemoteClient() {
    const Status up = session_.status();
    end(up ? Error(Errc::shut_down) : up.error());
  }

  void start() {
    const auto on_done = [self = shared_from_this()](const Status& checked) {
      if (checked) {
        self->prepare();
      } else {
        self->end(apps::blame(self->request_.peer, checked.error()));
      }
    };
    if (const auto asked = apps::check_daemon(session_, after(progress_timeout), on_done); !asked) {
      end(asked.error());
    }
  }

 private:
  template <class T>
  using Step = void (RemoteClient::*)(const T&);

  void prepare() {
    const Setup setup{request_.plan, request_.peer_memory, side().key()};
    ask(handler::prepare, encode(setup), decode_key, &RemoteClient::warm_up);
  }

  void warm_up(const Key& key) {
    side().set_remote_key(key);
    run(warm_up_for(request_.limit), &RemoteClient::measure);
  }

  void measure(const RunTotals& /*of_warm_up*/) { run(request_.limit, &RemoteClient::settle); }

  void settle(const RunTotals& totals) {
    totals_ = totals;
    ask(handler::account, bytes_of(side().issued()), decode_account, &RemoteClient::report);
  }

  void report(const Account& account) {
    const auto row = side().row(totals_, account);
    end(row ? Result<Buffer>(encode(*row)) : row.error());
  }

  template <class T>
  void ask(HandlerId handler, Bytes question, Result<T> (*decode)(Bytes), Step<T> next) {
    const auto on_reply = [self = shared_from_this(), decode, next](const Result<Message>& reply) {
      self->go_on(reply ? decode(reply->payload()) : reply.error(), next);
    };
    if (const auto asked = session_.call(handler, question, on_reply, {after(progress_timeout)});
        !asked) {
      end(asked.error());
    }
  }

  void run(const Limit& limit, Step<RunTotals> next) {
    side().run_in_background(limit, controller_,
                             [self = shared_from_this(), next](const Result<RunTotals>& totals) {
                               self->go_on(totals, next);
                             });
  }

  template <class T>
  void go_on(const Result<T>& result, Step<T> next) {
    if (result) {
      (this->*next)(*result);
    } else {
      end(apps::blame(request_.peer, result.error()));
    }
  }

  void end(const Result<Buffer>& reply) {
    if (responder_) {
      apps::answer(responder_, reply);
      responder_ = {};
      session_.close(after(reply ? closing_time : Duration()));
    }
  }

  Side& side() { return *Side::of(session_); }

  Request request_;
  Session session_;
  Session controller_;
  Responder responder_;
  RunTotals totals_;
};

}  // namespace

void run_remote_client(const Request& request, Session session, Session controller,
                       Responder responder) {
  std::make_shared<RemoteClient>(request, std::move(session), std::move(controller),
                                 std::move(responder))
      ->start();
}

}  // namespace railyard::perf
