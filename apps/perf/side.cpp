#include "perf/side.hpp"

namespace railyard::perf {
namespace {

bool initiates(const Plan& plan, Role role) { return role == Role::client || plan.bidirectional; }

/// Whether the peer's operations need a buffer here: as their target, or for the pongs.
bool responds(const Plan& plan, Role role) {
  return (role == Role::server || plan.bidirectional) && (plan.one_sided() || plan.ping_pong());
}

Row::Latency latency_of(const Histogram& rounds, const Plan& plan) {
  const double share = plan.ping_pong() ? 0.5 : 1;
  const auto at = [&](double fraction) {
    return share * static_cast<double>(rounds.quantile(fraction));
  };
  return {share * rounds.mean(), at(0.5), at(0.99), at(0.999), at(1)};
}

}  // namespace

template <void (Side::*Handler)(Bytes)>
void Side::dispatch(const Message& message) {
  if (Side* const side = of(message.session())) [[likely]] {
    (side->*Handler)(message.payload());
  }
}

void Side::install(const Worker& worker) {
  // Lambdas, so that each handler is one indirect call.
  worker.on_message(handler::data, [](const Message& data) { dispatch<&Side::on_data>(data); });
  worker.on_message(handler::ping, [](const Message& ping) { dispatch<&Side::on_ping>(ping); });
  worker.on_message(handler::pong, [](const Message& pong) { dispatch<&Side::on_pong>(pong); });
  worker.on_message(handler::moved, [](const Message& note) { dispatch<&Side::on_moved>(note); });
  worker.on_message(handler::stop, [](const Message& stop) { dispatch<&Side::on_stop>(stop); });
  worker.on_call(handler::data, [](const Message& data, Responder responder) {
    dispatch<&Side::on_data>(data);
    (void)responder.reply();  // fails only with the session
  });
}

void Side::on_session(const Session& session, SessionEvent event) {
  Side* const side = of(session);
  if (event == SessionEvent::down && side != nullptr && side->run_) {
    const Status reason = session.status();
    side->run_->abort(reason ? Error(Errc::closed) : reason.error());
  }
}

std::size_t Side::footprint(const Plan& plan, Role role) {
  const std::size_t buffers = (initiates(plan, role) ? 1U : 0U) + (responds(plan, role) ? 1U : 0U);
  return mib + buffers * (plan.buffer_size() + plan.pages * (sizeof(Range) + sizeof(Bytes)));
}

Side::Side(const Plan& plan, Role role, Worker worker, Session session)
    : plan_(plan),
      role_(role),
      worker_(std::move(worker)),
      session_(std::move(session)),
      arrivals_(!plan.one_sided()),
      answers_(!plan.one_sided()) {}

Status Side::allocate(Node& node, const Location& location) {
  if (initiates(plan_, role_)) {
    auto memory = Memory::create(node, location, plan_, &Plan::local_offset);
    if (!memory) {
      return memory.error();
    }
    const HandlerId to = plan_.ping_pong() ? handler::ping : handler::data;
    run_.emplace(plan_, session_,
                 sender_.emplace(plan_, session_, to, std::move(*memory), answers_));
  }
  if (responds(plan_, role_)) {
    const Plan::Layout layout = plan_.ping_pong() ? &Plan::local_offset : &Plan::remote_offset;
    auto memory = Memory::create(node, location, plan_, layout);
    if (!memory) {
      return memory.error();
    }
    if (plan_.ping_pong()) {
      echo_.emplace(plan_, session_, handler::pong, std::move(*memory), answers_);
    } else {
      target_.emplace(std::move(*memory));
    }
  }
  if (location.kind == MemoryKind::cuda && !sender_ && !echo_ && !target_) {
    // Messages arrive in the library's memory, but a GPU that was asked for must still exist.
    const auto trial = Memory::create(node, location, Plan(), &Plan::local_offset);
    return trial ? Status() : trial.error();
  }
  if (target_ && plan_.verify && plan_.op == Op::get) {
    for (std::uint64_t number = 1; number <= plan_.slots(); ++number) {
      offer(number);
    }
  }
  return target_status_;
}

void Side::set_remote_key(const Key& key) {
  if (sender_) {
    sender_->set_remote_key(key);
  }
}

void Side::run_in_background(const Limit& limit, Session controller, RunHandler on_done) {
  if (!run_ || background_ || !run_->status()) {
    on_done(fail(Errc::protocol, "the plan allows no run now"));
    return;
  }
  background_ = std::move(on_done);
  controller_ = std::move(controller);
  run_->start(limit);
  schedule();
}

Result<Faults> Side::faults(std::uint64_t issued_by_peer) const {
  if (!target_status_) {
    return target_status_.error();
  }
  if (plan_.verify) {
    Faults faults = arrivals_.faults(issued_by_peer);
    return faults += answers_.faults(plan_.ping_pong() || plan_.op == Op::get ? issued() : 0);
  }
  const std::uint64_t expected = plan_.one_sided() ? 0 : issued_by_peer;
  const std::uint64_t matched = std::min(expected, received_);
  return Faults{.lost = expected - matched, .duplicated = received_ - matched};
}

Result<Row> Side::row(const RunTotals& totals, const Account& peers) const {
  auto ours = faults(peers.issued);
  if (!ours) {
    return ours.error();
  }
  const SessionInfo info = session_.info();
  Row row{.plan = plan_,
          .peer_worker = info.peer_worker,
          .totals = totals,
          .rails = {{info.local_nid, info.driver, info.encrypted}},
          .faults = *ours += peers.faults};
  if (plan_.test == Test::lat) {
    row.latency = latency_of(run_->rounds(), plan_);
  } else if (plan_.test == Test::pages) {
    const Histogram& times = run_->submit_times();
    row.submit = {Duration(times.quantile(0.5)), Duration(times.max())};
  }
  return row;
}

inline void Side::consume(Bytes payload, Checker& checker) const {
  if (plan_.verify) [[unlikely]] {
    checker.check_message(payload, plan_.size, plan_.pages);
  } else if (!payload.empty()) {
    // A payload need not start on a cache line, so its last byte can lie in one more.
    std::byte digest = payload.back();
    for (std::size_t offset = 0; offset < payload.size(); offset += cache_line) {
      digest ^= payload[offset];
    }
    asm volatile("" : : "r"(digest));  // The reads must happen, though nothing uses them.
  }
}

void Side::on_data(Bytes payload) {
  consume(payload, arrivals_);
  ++received_;
}

void Side::on_ping(Bytes payload) {
  on_data(payload);
  if (echo_) [[likely]] {
    echo_->issue(received_);
    if (echo_->issued() != received_ || !echo_->status()) [[unlikely]] {
      schedule();
    }
  }
}

void Side::on_pong(Bytes payload) {
  consume(payload, answers_);
  if (run_) [[likely]] {
    run_->on_pong();
  }
}

/// The initiator leaves the slot alone until this has returned.
void Side::on_moved(Bytes payload) {
  const std::uint64_t number = decode_count(payload).value_or(0);
  bool intact = plan_.verify && target_;
  if (intact && plan_.op == Op::get) {
    offer(number + plan_.slots());
  } else if (intact) {
    const Result<bool> held = target_->holds(number % plan_.slots(), number);
    intact = held.value_or(false);
    if (!held) {
      target_status_ = held.error();
    }
  }
  arrivals_.record(number, intact);
}

void Side::on_stop(Bytes /*payload*/) {
  if (background_) {
    run_->stop();
  }
}

/// Puts in place what the get with this number will fetch.
void Side::offer(std::uint64_t number) {
  if (const Status filled = target_->fill(number % plan_.slots(), number); !filled) {
    target_status_ = filled;
  }
}

void Side::schedule() {
  if (scheduled_) {
    return;
  }
  const auto task = [session = session_] {
    if (Side* const side = of(session)) {
      side->pump();
    }
  };
  scheduled_ = worker_.post(task).has_value();
  if (!scheduled_) {
    session_.close(Clock::now());
  }
}

/// The work that no arrival prompts: pongs that found no room, and a background run.
void Side::pump() {
  scheduled_ = false;
  if (echo_) {
    echo_->issue(received_);
    if (!echo_->status()) {
      session_.close(Clock::now());
      return;
    }
  }
  if (background_ && run_->active()) {
    if (!controller_.status()) {
      run_->stop();
    }
    run_->step();
  }
  if (background_ && !run_->active()) {
    // It may start the next run.
    std::exchange(background_,
                  {})(run_->status() ? Result<RunTotals>(run_->totals()) : run_->status().error());
  }
  if (background_ || (echo_ && echo_->issued() != received_)) {
    schedule();
  }
}

}  // namespace railyard::perf
