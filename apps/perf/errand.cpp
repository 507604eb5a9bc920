#include "perf/errand.hpp"

#include <memory>

#include "perf/client.hpp"
#include "perf/side.hpp"

namespace railyard::perf {
namespace {

/// Its callbacks own it. The steps are those of `measure`, which must not run inside a poll.
class Errand : public std::enable_shared_from_this<Errand>, Immovable {
 public:
  Errand(Request request, Session session, Session asker, Responder responder)
      : request_(std::move(request)),
        session_(std::move(session)),
        asker_(std::move(asker)),
        responder_(std::move(responder)) {}

  /// A session that goes down drops its side, and with it the callback of a run.
  ~Errand() {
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
    if (const auto asked = apps::check_daemon(session_, after(patience), on_done); !asked) {
      end(asked.error());
    }
  }

 private:
  template <class T>
  using Step = void (Errand::*)(const T&);

  void prepare() {
    const Setup setup{request_.plan, request_.peer_memory, side().key()};
    ask(handler::prepare, encode(setup), decode_key, &Errand::warm_up);
  }

  void warm_up(const Key& key) {
    side().aim_at(key);
    run(warm_up_for(request_.limit), &Errand::measure);
  }

  void measure(const Tally& /*of_warm_up*/) { run(request_.limit, &Errand::settle); }

  void settle(const Tally& tally) {
    tally_ = tally;
    ask(handler::account, bytes_of(side().issued()), decode_account, &Errand::report);
  }

  void report(const Account& account) {
    const auto row = side().row(tally_, account);
    end(row ? Result<Buffer>(encode(*row)) : row.error());
  }

  template <class T>
  void ask(HandlerId handler, Bytes question, Result<T> (*decode)(Bytes), Step<T> next) {
    const auto on_reply = [self = shared_from_this(), decode, next](const Result<Message>& reply) {
      self->go_on(reply ? decode(reply->payload()) : reply.error(), next);
    };
    if (const auto asked = session_.call(handler, question, on_reply, {after(patience)}); !asked) {
      end(asked.error());
    }
  }

  void run(const Limit& limit, Step<Tally> next) {
    side().run_in_background(limit, asker_,
                             [self = shared_from_this(), next](const Result<Tally>& tally) {
                               self->go_on(tally, next);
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
  Session asker_;
  Responder responder_;
  Tally tally_;
};

}  // namespace

void run_errand(const Request& request, Session session, Session asker, Responder responder) {
  std::make_shared<Errand>(request, std::move(session), std::move(asker), std::move(responder))
      ->start();
}

}  // namespace railyard::perf
