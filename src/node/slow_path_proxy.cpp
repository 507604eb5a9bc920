#include "node/slow_path_proxy.hpp"

#include "node/slow_path.hpp"
#include "session/session_core.hpp"

namespace railyard {
namespace {

/// Whether a look-up failed because no node is there, rather than because one refused.
bool is_absent(const PeerEntry* entry, const Error& failure) {
  return entry != nullptr && !entry->result() &&
         (failure.code() == Errc::unreachable || failure.code() == Errc::peer_lost);
}

}  // namespace

SlowPathProxy::SlowPathProxy(SlowPath& slow_path, std::shared_ptr<Inbox> inbox)
    : slow_path_(slow_path),
      inbox_(std::move(inbox)),
      table_([this](std::shared_ptr<PeerEntry> entry) {
        post([entry = std::move(entry)](SlowPath& slow) { slow.discovery().ping(entry); });
      }) {}

void SlowPathProxy::post(Function<void(SlowPath&)> task) {
  inbox_->post([&slow_path = slow_path_, task = std::move(task)] { task(slow_path); });
}

void SlowPathProxy::connect(SessionRef session, const Endpoint& endpoint,
                            const Destination& destination, Deadline retry_until) {
  auto on_found = [this, session = std::move(session), endpoint, destination, retry_until](
                      const std::shared_ptr<PeerEntry>& entry, const Status& found) {
    if (found) {
      post([session, entry, destination](SlowPath& slow) {
        slow.connections().connect(session, entry, destination);
      });
    } else if (is_absent(entry.get(), found.error()) && session->status() &&
               Clock::now() < retry_until) {
      // Discovery paces the attempts. This goes through the loop, since it is in the middle of one.
      post([this, session, endpoint, destination, retry_until](SlowPath&) {
        connect(session, endpoint, destination, retry_until);
      });
    } else {
      session->on_worker([found](SessionCore& core) { core.on_peer_gone(found.error()); });
    }
  };
  const bool waits = retry_until != Deadline{};
  table_.look_up(endpoint, waits ? PeerTable::Age::urgent : PeerTable::Age::any,
                 std::move(on_found));
}

template <class Task>
void SlowPathProxy::post_to_record(SessionRef session, Task task) {
  post([session = std::move(session), task = std::move(task)](SlowPath& slow) {
    if (SessionRecord* const record = slow.connections().find(*session)) {
      task(*record);
    }
  });
}

void SlowPathProxy::on_answer(SessionRef session, LaneId lane) {
  post_to_record(std::move(session), [lane](SessionRecord& record) { record.on_answer(lane); });
}

void SlowPathProxy::on_stalled(SessionRef session, LaneId lane, Duration silence) {
  post_to_record(std::move(session),
                 [lane, silence](SessionRecord& record) { record.on_stalled(lane, silence); });
}

void SlowPathProxy::on_silent(SessionRef session, Duration silence) {
  post_to_record(std::move(session),
                 [silence](SessionRecord& record) { record.on_silent(silence); });
}

void SlowPathProxy::on_bulk(SessionRef session) {
  post_to_record(std::move(session), [](SessionRecord& record) { record.on_bulk(); });
}

void SlowPathProxy::on_busy(SessionRef session, LaneId lane) {
  post_to_record(std::move(session), [lane](SessionRecord& record) { record.on_busy(lane); });
}

void SlowPathProxy::on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) {
  post_to_record(std::move(session), [lane, failure = std::move(failure)](SessionRecord& record) {
    record.on_closed(lane, failure);
  });
}

void SlowPathProxy::park(SessionRef session) {
  post_to_record(std::move(session), [](SessionRecord& record) { record.park(); });
}

void SlowPathProxy::reopen(SessionRef session) {
  post_to_record(std::move(session), [](SessionRecord& record) { record.reopen(); });
}

void SlowPathProxy::serve_gpus(SessionRef session, const Gpus& gpus) {
  post_to_record(std::move(session), [gpus](SessionRecord& record) { record.serve_gpus(gpus); });
}

void SlowPathProxy::forget(SessionRef session, bool tell_peer) {
  post([session = std::move(session), tell_peer](SlowPath& slow) {
    slow.connections().forget(*session, tell_peer);
  });
}

}  // namespace railyard
