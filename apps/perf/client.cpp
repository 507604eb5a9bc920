#include "perf/client.hpp"

#include <algorithm>
#include <memory>

#include "perf/side.hpp"

namespace railyard::perf {
namespace {

using namespace std::chrono_literals;

/// The rails that carried anything.
std::vector<Row::Rail> rails_used(const NodeStatus& before, const NodeStatus& after) {
  const auto total = [](const NodeStatus::Rail& rail) { return rail.tx_bytes + rail.rx_bytes; };
  std::vector<Row::Rail> used;
  for (const NodeStatus::Rail& rail : after.rails) {
    std::uint64_t bytes = total(rail);
    std::uint64_t replayed = rail.replayed_frames;
    const auto earlier = std::ranges::find(before.rails, rail.nid, &NodeStatus::Rail::nid);
    // A rail that was removed and added again counts from zero.
    if (earlier != before.rails.end() && total(*earlier) <= bytes) {
      bytes -= total(*earlier);
      replayed -= std::min(replayed, earlier->replayed_frames);
    }
    if (bytes > 0) {
      const bool encrypted = std::ranges::any_of(after.lanes, [&](const NodeStatus::Lane& lane) {
        return lane.local_nid == rail.nid && lane.encrypted;
      });
      used.push_back({rail.nid, rail.driver, encrypted, bytes, replayed});
    }
  }
  return used;
}

/// One plan on one session.
class Measurement {
 public:
  Measurement(Node& node, const Worker& worker, const Request& request, const Session& session,
              const std::atomic<bool>& interrupted)
      : node_(node),
        worker_(worker),
        request_(request),
        session_(session),
        interrupted_(interrupted),
        side_(std::make_shared<Side>(request.plan, Role::client, worker, session)) {}

  Result<Row> perform() {
    if (auto prepared = prepare(); !prepared) {
      return prepared.error();
    }
    if (auto warmed = run(warm_up_for(request_.limit)); !warmed) {
      return warmed.error();
    }
    const auto before = node_.status();
    const auto totals = run(request_.limit);
    if (!totals) {
      return totals.error();
    }
    const auto after = node_.status();
    if (!before || !after) {
      return before ? after.error() : before.error();
    }
    const auto account = ask(handler::account, bytes_of(side_->issued()), decode_account);
    auto row = account ? side_->row(*totals, *account) : account.error();
    if (!row) {
      return row;
    }
    row->pair = request_.pair;
    if (auto used = rails_used(*before, *after); !used.empty()) {
      row->rails = std::move(used);
    }
    return row;
  }

 private:
  template <class T>
  Result<T> ask(HandlerId handler, Bytes question, Result<T> (*decode)(Bytes)) {
    const auto reply = session_.call_and_wait(handler, question, after(progress_timeout));
    return reply ? decode(reply->bytes()) : reply.error();
  }

  Status prepare() {
    if (auto allocated = side_->allocate(node_, request_.memory); !allocated) {
      return allocated;
    }
    if (auto checked = apps::check_daemon_and_wait(session_, after(progress_timeout)); !checked) {
      return checked;
    }
    session_.set_user_data(side_);
    const Setup setup{request_.plan, request_.peer_memory, side_->key()};
    const auto key = ask(handler::prepare, encode(setup), decode_key);
    if (!key && key.error().application_code() == static_cast<std::uint32_t>(Errc::no_device)) {
      return fail(Errc::application, "{} (--peer-mem chooses this peer's memory)",
                  key.error().detail());
    }
    if (!key) {
      return key.error();
    }
    side_->set_remote_key(*key);
    return {};
  }

  Result<RunTotals> run(const Limit& limit) {
    // Shared, because after a failure the reply can come later than this returns.
    const auto reverse = std::make_shared<std::optional<Result<RunTotals>>>();
    const auto on_reply = [reverse](const Result<Message>& reply) {
      *reverse = reply ? decode_totals(reply->payload()) : reply.error();
    };
    if (!request_.plan.bidirectional) {
      *reverse = RunTotals();
    } else if (auto asked = session_.call(handler::run, encode(limit), on_reply); !asked) {
      return asked.error();
    }

    Run& forward = side_->run();
    if (forward.status()) {
      forward.start(limit);
    }
    while (forward.active()) {
      forward.step();
      if (interrupted_.load(std::memory_order_relaxed)) [[unlikely]] {
        forward.stop();
      }
      if (request_.plan.ping_pong() && forward.active()) {
        worker_.poll_or_sleep(forward.next_step());
      } else {
        worker_.poll();
      }
    }
    if (!forward.status()) {
      return forward.status().error();
    }

    for (bool told = false; !reverse->has_value();) {
      told = told || (interrupted_ && session_.send(handler::stop, {}));
      worker_.poll_or_sleep(after(100ms));
    }
    const Result<RunTotals>& theirs = **reverse;
    if (!theirs) {
      return theirs;
    }
    const RunTotals& ours = forward.totals();
    return RunTotals{ours.messages + theirs->messages, std::max(ours.elapsed, theirs->elapsed),
                     std::max(ours.longest_stall, theirs->longest_stall)};
  }

  Node& node_;
  const Worker& worker_;
  const Request& request_;
  const Session& session_;
  const std::atomic<bool>& interrupted_;
  std::shared_ptr<Side> side_;
};

}  // namespace

Limit warm_up_for(const Limit& limit) {
  return {std::clamp<std::uint64_t>(limit.messages / 10, 1, 1'000'000),
          std::min(limit.time, std::clamp<Duration>(limit.time / 10, 30ms, 200ms))};
}

Result<Row> measure(Node& node, const Worker& worker, const Request& request,
                    const std::atomic<bool>& interrupted) {
  Side::install(worker);
  worker.on_session(Side::on_session);
  const RailPair pair = request.pair.value_or(RailPair());
  const auto session = worker.connect(
      request.peer,
      {.worker = request.peer_worker, .local_nid = pair.local_nid, .peer_nid = pair.peer_nid});
  if (!session) {
    return session.error();
  }
  const auto row = Measurement(node, worker, request, *session, interrupted).perform();

  // Both sides give back their buffers when the session is down.
  const Deadline deadline = after(row ? closing_time : 0s);
  session->close(deadline);
  while (session->status() && Clock::now() < deadline) {
    worker.poll_or_sleep(deadline);
  }
  return row ? row : apps::blame(request.peer, row.error());
}

}  // namespace railyard::perf
