#include "sim/process.hpp"

namespace railyard::sim {
namespace {

// clang-format off
constexpr std::array<SessionSettings, Worker::profiles> profile_settings = {{
  // credits, pool, high water, reserve, depth, ops, budgets, largest, close, fence, idle, tick, grants, backlog
  {512, 2048, 25, 2, 1024, 2048, 64 * mib,  256 * mib, gib, 10s, 1s,    0s,    1s,    4096},
  {512, 2048, 25, 2, 1024, 2048, 64 * mib,  256 * mib, gib, 10s, 20ms,  200ms, 50ms,  4096},
  {64,  64,   50, 2, 64,   256,  mib,       mib,       gib, 10s, 100ms, 0s,    250ms, 2},
  {32,  2048, 25, 1, 16,   64,   64 * kib,  64 * kib,  gib, 10s, 2ms,   20ms,  5ms,   1},
  {16,  16,   1,  4, 256,  512,  256 * kib, 16 * kib,  gib, 10s, 10ms,  0s,    100ms, 4},
  {8,   16,   50, 2, 4,    16,   0,         0,         gib, 10s, 5ms,   40ms,  10ms,  1},
  {64,  64,   50, 2, 8,    64,   64 * kib,  mib,       gib, 10s, 10ms,  0s,    100ms, 4,    4096},
  {16,  16,   50, 2, 1,    16,   0,         0,         gib, 10s, 5ms,   40ms,  10ms,  1,    12},
}};
// clang-format on

/// A host keeps its control for life, and each run brings its own.
class Forwarder final : public SessionControl {
 public:
  explicit Forwarder(Worker& worker) : to_(worker.slow_path) {}

  void on_answer(SessionRef session, LaneId lane) override {
    to_->on_answer(std::move(session), lane);
  }
  void on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) override {
    to_->on_closed(std::move(session), lane, std::move(failure));
  }
  void on_stalled(SessionRef session, LaneId lane, Duration silence) override {
    to_->on_stalled(std::move(session), lane, silence);
  }
  void on_silent(SessionRef session, Duration silence) override {
    to_->on_silent(std::move(session), silence);
  }
  void on_bulk(SessionRef session) override { to_->on_bulk(std::move(session)); }
  void on_busy(SessionRef session, LaneId lane) override { to_->on_busy(std::move(session), lane); }
  void park(SessionRef session) override { to_->park(std::move(session)); }
  void reopen(SessionRef session) override { to_->reopen(std::move(session)); }
  void serve_gpus(SessionRef session, const Gpus& gpus) override {
    to_->serve_gpus(std::move(session), gpus);
  }
  void forget(SessionRef session, bool tell_peer) override {
    to_->forget(std::move(session), tell_peer);
  }

 private:
  SessionControl*& to_;
};

}  // namespace

std::size_t Worker::draw_profile(Random& random, bool has_backlog) {
  std::size_t profile = random.below(profiles);
  while (has_backlog && profile_settings.at(profile).backlog == 0) {
    profile = random.below(profiles);
  }
  return profile;
}

Worker::Worker(std::size_t profile)
    : host(or_throw(SessionHost::create(
          {0, profile_settings.at(profile), memory, std::make_shared<Forwarder>(*this)}, 0))) {
  host->adopt();
  Handlers& handlers = host->handlers();
  handlers.set(AcceptHandler([this](const Session& session, Bytes greeting) {
    application->on_accept(session, greeting);
    return Status();
  }));
  handlers.set(SessionHandler([this](const Session& session, SessionEvent event) {
    application->on_session(session, event);
  }));
  for (HandlerId id = 0; id < most_operations; ++id) {
    handlers.set(id, MessageHandler([this, id](const Message& message) {
                   application->on_message(id, message);
                 }));
    handlers.set(id, CallHandler([this, id](const Message& message, Responder responder) {
                   application->on_call(id, message, std::move(responder));
                 }));
  }
}

Worker::~Worker() { host->stop(); }

Process::Process(World& world, char name, Worker& its_worker, std::vector<Rail> its_rails,
                 Duration lag)
    : worker(its_worker),
      nic{name},
      rails(std::move(its_rails)),
      port(std::make_shared<Port>(world)),
      world_(world),
      lag_(lag) {
  // A new table, because a key's id decides which others are recalled with it.
  worker.memory->keys = or_throw(KeyTable::create(1));
  worker.memory->incarnation = static_cast<std::uint64_t>(name) << 8U;
  worker.memory->registry = std::make_shared<Registry>();
  worker.memory->on_region_lost = [this] { post([this] { host().fail_lost_transfers(); }); };
  for (Rail& rail : rails) {
    if (rail.is(NetType::o2ib)) {
      std::ignore = worker.memory->registry->add_rail(rail.id, {std::make_shared<Registrar>(rail)});
    }
  }
  takes_turns = world.random.chance(30);
  host().loop().add(port);
  host().poll(world.now());
}

Process::~Process() {
  world_.count(Seen::failovers, counters->failovers.get());
  world_.count(Seen::replays, counters->replayed_frames.get());
  world_.count(Seen::duplicates_dropped, counters->duplicate_frames.get());
  host().loop().drop_ports();
}

Deadline Process::next_poll() {
  if (std::exchange(nic.has_work, false) && wakes_at_ == no_deadline) {
    wakes_at_ = world_.now() + world_.random.up_to(lag_);
  }
  return std::max(std::min(wakes_at_, host().loop().timers().next()), paused_until_);
}

void Process::poll() {
  take_turn();
  const bool worked = host().poll(world_.now()) != 0;
  world_.require(
      counters->protocol_errors.get() + counters->damaged_frames.get() <= nic.corrupt_frames,
      "honest peers disagreed: {} found fault with a frame that was whole", name());
  wakes_at_ = worked ? world_.now() + 100ns + world_.random.up_to(lag_) : no_deadline;
}

void Process::pause(Duration time) { paused_until_ = std::max(paused_until_, world_.now() + time); }

Deadline Process::polled_after(Deadline time) const {
  constexpr int polls = 16;
  return std::max(time, paused_until_) + polls * (lag_ + 100ns);
}

void Process::post(Function<void()> task) {
  host().loop().mailbox().post(std::move(task));
  nic.has_work = true;
}

void Process::set_owner(bool is_caller) const {
  if (is_caller) {
    host().adopt();
  } else {
    host().abandon();
  }
}

void Process::take_turn() {
  if (takes_turns && !host().polling() && host().adopt() && host().catch_up(world_.now()) != 0) {
    world_.count(Seen::handovers);
    nic.has_work = true;
  }
}

bool Process::check_for_leaks() {
  bool all_clean = true;
  SessionHost& left = host();
  const auto check = [&](bool clean, std::string_view what) {
    all_clean = all_clean && clean;
    world_.require(clean, "promise 5: {} leaked {}", name(), what);
  };
  check(left.counters().sessions.get() == 0 && worker.host.use_count() == 1, "a session");
  check(left.counters().lanes.get() == 0, "a lane");
  check(left.ops().free_count() == left.settings().operations, "an operation");
  check(left.ops().extra_count() == 0 && left.counters().backlog_operations.get() == 0,
        "an operation that had waited");
  check(left.receives().posted_count() == 0, "a receive");
  check(left.credit_pool() == left.settings().credit_pool, "credits");
  check(left.blocks()->sending.total() == 0 && left.blocks()->receiving.total() == 0, "budget");
  check(left.counters().unexpected_bytes.get() == 0, "a tagged message");
  check(left.counters().deferred_calls.get() == 0, "a call");
  check(left.counters().stalled_sessions.get() == 0, "a stall");
  check(left.loop().timers().next() == no_deadline, "a timer");
  check(left.loop().mailbox().empty(), "mail");
  check(left.counters().callback_exceptions.get() == 0, "an exception");
  return all_clean;
}

}  // namespace railyard::sim
