#include "perf/pattern.hpp"

#include <csignal>
#include <memory>

#include "common/interrupts.hpp"
#include "perf/run.hpp"

namespace railyard::perf {
namespace {

/// The pairs that run at once. In all-to-all each host sends to one and receives from one, so a
/// full-bisection fabric gives every row its line rate.
std::vector<HostPair> round_of(Pattern pattern, std::span<const std::string> hosts,
                               std::size_t round) {
  std::vector<HostPair> pairs;
  for (std::size_t from = 0; from < hosts.size(); ++from) {
    const std::size_t to = pattern == Pattern::all_to_all ? (from + round + 1) % hosts.size() : 0;
    if (from != to) {
      pairs.push_back({{from, hosts[from]}, {to, hosts[to]}});
    }
  }
  return pairs;
}

/// A host gives up a stalled step by itself, so this limit is only for a worker that has stopped.
Deadline deadline_for(const Limit& limit) {
  return limit.time > std::chrono::years(1) ? no_deadline
                                            : after(2 * limit.time + 4 * progress_timeout);
}

/// Keeps a session with each host, which shows when one has died.
class Conductor : Immovable {
 public:
  Conductor(const Worker& worker, std::span<const std::string> hosts) : worker_(worker) {
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      sessions_.push_back(
          hosts[rank].empty()
              ? fail(Errc::unreachable,
                     "rank {} did not join; see its output, or raise --join-timeout", rank)
              : worker.connect(hosts[rank]));
    }
  }

  ~Conductor() {
    for (const Result<Session>& session : sessions_) {
      if (session) {
        session->close(Clock::now());
      }
    }
  }

  /// Waits for dead hosts only once, and lets the first round start together.
  void call_roll(std::span<const std::string> hosts) {
    // Each callback shares it until its call has ended.
    const auto answers = std::make_shared<std::vector<Status>>(hosts.size());
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      const auto on_done = [answers, rank](const Status& answer) { (*answers)[rank] = answer; };
      const auto ask = [&] {
        return apps::check_daemon(*sessions_[rank], after(progress_timeout), on_done);
      };
      if (const Status asked = sessions_[rank] ? submit(ask) : Status(); !asked) {
        on_done(asked);
      }
    }
    poll_until([&] { return answers.use_count() == 1; });
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      if (const Status& answer = (*answers)[rank]; !answer) {
        sessions_[rank]->close(Clock::now());
        sessions_[rank] = apps::blame(hosts[rank], answer.error());
      }
    }
  }

  /// Returns no rows if it is interrupted.
  std::vector<Row> measure(Request request, const std::vector<HostPair>& pairs) {
    // Each callback shares it until its call has ended.
    const auto rows = std::make_shared<std::vector<Row>>(pairs.size());
    for (std::size_t index = 0; index < pairs.size(); ++index) {
      const HostPair& pair = pairs[index];
      Row& row = (*rows)[index] = {.plan = request.plan, .hosts = pair};
      request.peer = pair.to.address;
      const auto on_reply = [rows, &row](const Result<Message>& reply) {
        const auto measured = reply ? decode_row(reply->payload(), row) : reply.error();
        if (measured) {
          row = *measured;
        } else {
          row.error = apps::blame(row.hosts->from.address, measured.error());
        }
      };
      const auto ask = [&] {
        return sessions_[pair.from.rank]->call(handler::measure, encode(request), on_reply,
                                               {deadline_for(request.limit)});
      };
      const Status both = alive(pair.from) ? alive(pair.to) : alive(pair.from);
      const Status asked = both ? submit(ask) : both;
      if (!asked) {
        row.error = asked.error();
      }
    }
    poll_until([&] { return rows.use_count() == 1; });
    return rows.use_count() == 1 ? *rows : std::vector<Row>();
  }

  [[nodiscard]] bool interrupted() const { return interrupted_; }

 private:
  Status alive(const HostPair::Host& host) const {
    const Result<Session>& session = sessions_[host.rank];
    return session ? session->status() : session.error();
  }

  /// With more hosts than the worker has `max-operations`, some must wait their turn.
  Status submit(const auto& attempt) {
    Result<OperationId> accepted = Error(Errc::cancelled);
    poll_until([&] { return !(accepted = attempt()).try_again(); });
    return accepted ? Status() : accepted.error();
  }

  void poll_until(const auto& done) {
    while (!interrupted_ && !done()) {
      worker_.poll_or_sleep(after(std::chrono::milliseconds(100)));
    }
  }

  const Worker& worker_;
  const std::atomic<bool>& interrupted_ = apps::catch_interrupts({SIGINT});
  std::vector<Result<Session>> sessions_;
};

}  // namespace

Status measure_pattern(const Worker& worker, Pattern pattern, std::span<const std::string> hosts,
                       std::span<const Request> sizes, Report report) {
  Conductor conductor(worker, hosts);
  conductor.call_roll(hosts);
  const std::size_t rounds = pattern == Pattern::all_to_all ? hosts.size() - 1 : 1;
  for (const Request& size : sizes) {
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::vector<Row> rows = conductor.measure(size, round_of(pattern, hosts, round));
      if (conductor.interrupted()) {
        report.note_interrupt();
        return report.verdict();
      }
      for (const Row& row : rows) {
        report.add(row);
      }
    }
  }
  return report.verdict();
}

}  // namespace railyard::perf
