#include "doctor/matrix.hpp"

#include <algorithm>
#include <memory>

#include "base/units.hpp"
#include "common/service.hpp"
#include "common/survey.hpp"

namespace railyard::doctor {
namespace {

// Each takes a descriptor at both ends, of which a process usually has 1024.
constexpr std::size_t pairs_at_once = 256;
constexpr unsigned timed_round_trips = 5;
// Longer than a jumbo frame, and than any RDMA MTU.
constexpr std::array<std::byte, 16 * kib> full_size_message{};

/// One pair's session. Its callbacks may outlive the batch.
struct Probe {
  PairResult* pair = nullptr;
  Session session;
  Deadline begun = Clock::now();
  Duration took{};
  std::optional<Status> ended{};

  [[nodiscard]] bool waits() const { return !ended; }
  [[nodiscard]] bool answered() const { return ended && *ended; }
  [[nodiscard]] bool stalled() const { return waits() && !session.info().local_nid.empty(); }
};

/// A node that lacks the handler has received the whole message by the time it says so.
Status arrival_of(const Result<Message>& reply) {
  return reply || reply.error().code() == Errc::unknown_handler ? Status() : reply.error();
}

class Prober {
 public:
  Prober(Worker worker, const MatrixPlan& plan, const Matrix& matrix)
      : worker_(std::move(worker)), plan_(plan), matrix_(matrix) {}

  void run(std::span<PairResult* const> batch) {
    probes_.clear();
    for (PairResult* const pair : batch) {
      begin(*pair);
    }
    await_answers();
    for (const auto& probe : probes_) {
      conclude(*probe);
    }
    // One at a time, or each would measure the queue of the others.
    for (const auto& probe : probes_) {
      if (probe->pair->state == PairState::ok) {
        time_round_trips(*probe);
      }
    }
  }

 private:
  void begin(PairResult& pair) {
    const auto probe = probes_.emplace_back(std::make_shared<Probe>(&pair));
    const auto session =
        worker_.connect(plan_.address, {.worker = plan_.peer_worker,
                                        .local_nid = matrix_.local_rails[pair.local].nid,
                                        .peer_nid = matrix_.peer_rails[pair.peer].nid});
    const auto on_reply = [weak = std::weak_ptr(probe)](const Result<Message>& reply) {
      if (const auto waiting = weak.lock()) {
        waiting->ended = arrival_of(reply);
        waiting->took = Clock::now() - waiting->begun;
      }
    };
    probe->session = session.value_or(Session());
    const auto called =
        session ? session->call(apps::echo_handler, full_size_message, on_reply) : session.error();
    if (!called) {
      probe->ended = called.error();
    }
  }

  /// Progress renews the patience, so that a busy machine is not taken for a dead rail.
  void await_answers() {
    const auto count = [this](bool (Probe::*is)() const) {
      return std::ranges::count_if(probes_, [is](const auto& probe) { return (*probe.*is)(); });
    };
    Deadline limit = after(plan_.patience);
    for (std::ptrdiff_t answers = 0, stalls = 0; count(&Probe::waits) != 0;) {
      worker_.poll_or_sleep(limit);
      bool progress = count(&Probe::answered) > answers;
      answers = count(&Probe::answered);
      if (!progress && Clock::now() >= limit) {
        // A lane may have only just connected.
        progress = count(&Probe::stalled) > stalls;
        stalls = count(&Probe::stalled);
        if (!progress) {
          return;
        }
      }
      limit = progress ? after(plan_.patience) : limit;
    }
  }

  static void conclude(const Probe& probe) {
    PairResult& pair = *probe.pair;
    if (probe.answered()) {
      pair.state = PairState::ok;
      pair.round_trip = probe.took;
      return;
    }
    pair.state = probe.stalled() ? PairState::stalls : PairState::unreachable;
    if (probe.ended) {
      pair.error = probe.ended->error();
    }
    if (probe.session) {
      probe.session.close(Clock::now());
    }
  }

  void time_round_trips(const Probe& probe) {
    for (unsigned trip = 0; trip < timed_round_trips && !peer_fell_silent_; ++trip) {
      const Deadline start = Clock::now();
      if (const Status flushed = probe.session.flush_and_wait(after(plan_.patience)); !flushed) {
        probe.pair->state = PairState::unreachable;
        probe.pair->error = flushed.error();
        peer_fell_silent_ = true;
        return;
      }
      probe.pair->round_trip = std::min(probe.pair->round_trip, Clock::now() - start);
    }
  }

  Worker worker_;
  const MatrixPlan& plan_;
  const Matrix& matrix_;
  std::vector<std::shared_ptr<Probe>> probes_;
  /// The others then keep their first answer's time, and do not each wait in vain.
  bool peer_fell_silent_ = false;
};

/// Pairs that remain to be tried come out as `skipped`.
void lay_out(const apps::Survey& survey, Matrix& matrix) {
  matrix.name = survey.peer.name;
  for (const NodeStatus::Rail& rail : survey.local_rails) {
    // A node that listens on loopback has that rail whether or not it leads anywhere.
    const auto starts_here = [&](const apps::RailPair& pair) { return pair.local_nid == rail.nid; };
    if (rail.device != "lo" || std::ranges::any_of(survey.pairs, starts_here)) {
      matrix.local_rails.push_back({rail.nid, rail.state != "down", rail.device});
    }
  }
  for (const PeerInfo::Rail& rail : survey.peer.rails) {
    matrix.peer_rails.push_back({rail.nid, rail.up});
  }
  for (std::size_t row = 0; row < matrix.local_rails.size(); ++row) {
    for (std::size_t column = 0; column < matrix.peer_rails.size(); ++column) {
      const RailEnd& ours = matrix.local_rails[row];
      const RailEnd& theirs = matrix.peer_rails[column];
      PairState state = PairState::skipped;
      if (net_of(ours) != net_of(theirs)) {
        state = PairState::other_net;
      } else if (!ours.up || !theirs.up) {
        state = PairState::down;
      } else if (!survey.pairs.contains({ours.nid, theirs.nid})) {
        state = PairState::no_route;
      }
      matrix.pairs.push_back({row, column, state});
    }
  }
}

}  // namespace

Matrix try_pairs(Node& node, const MatrixPlan& plan) {
  Matrix matrix{.address = plan.address};
  const auto survey = apps::survey_rails(node, plan.address);
  // Unpinned, since a node that runs here may be spinning on the same lcore.
  const auto worker = survey ? node.attach(Pinning::leave) : survey.error();
  if (!worker) {
    matrix.discovered = worker.error();
    return matrix;
  }
  lay_out(*survey, matrix);
  std::vector<PairResult*> untried;
  for (PairResult& pair : matrix.pairs) {
    if (pair.state == PairState::skipped &&
        (!plan.skip_shm || net_of(matrix.local_rails[pair.local]) != "shm")) {
      untried.push_back(&pair);
    }
  }
  Prober prober(*worker, plan, matrix);
  for (std::span rest(untried); !rest.empty();) {
    const std::size_t count = std::min(rest.size(), pairs_at_once);
    prober.run(rest.first(count));
    rest = rest.subspan(count);
  }
  return matrix;
}

}  // namespace railyard::doctor
