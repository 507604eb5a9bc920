#include "node/slow_path_link.hpp"

#include "node/slow_path.hpp"
#include "session/session_core.hpp"

namespace railyard {

SlowPathLink::SlowPathLink(SlowPath& slow_path, std::shared_ptr<Inbox> inbox)
    : slow_path_(slow_path),
      inbox_(std::move(inbox)),
      table_([this](std::shared_ptr<PeerEntry> entry) {
        post([entry = std::move(entry)](SlowPath& slow) { slow.discovery().ping(entry); });
      }) {}

void SlowPathLink::post(Function<void(SlowPath&)> task) {
  inbox_->post([&slow_path = slow_path_, task = std::move(task)] { task(slow_path); });
}

void SlowPathLink::connect(SessionRef session, const Endpoint& endpoint,
                           const Destination& destination) {
  table_.look_up(
      endpoint, PeerTable::Age::any,
      [this, session = std::move(session), destination](const std::shared_ptr<PeerEntry>& entry,
                                                        const Status& found) {
        if (!found) {
          session->on_worker([found](SessionCore& core) { core.on_peer_gone(found.error()); });
          return;
        }
        post([session, entry, destination](SlowPath& slow) {
          slow.switchboard().connect(session, entry, destination);
        });
      });
}

void SlowPathLink::on_answer(SessionRef session, LaneId lane) {
  post([session = std::move(session), lane](SlowPath& slow) {
    slow.switchboard().on_answer(*session, lane);
  });
}

void SlowPathLink::on_closed(SessionRef session, LaneId lane, std::optional<Error> failure) {
  post([session = std::move(session), lane, failure = std::move(failure)](SlowPath& slow) {
    slow.switchboard().on_closed(*session, lane, failure);
  });
}

void SlowPathLink::park(SessionRef session) {
  post([session = std::move(session)](SlowPath& slow) { slow.switchboard().park(*session); });
}

void SlowPathLink::reopen(SessionRef session) {
  post([session = std::move(session)](SlowPath& slow) { slow.switchboard().reopen(*session); });
}

void SlowPathLink::serve_gpus(SessionRef session, const Gpus& gpus) {
  post([session = std::move(session), gpus](SlowPath& slow) {
    slow.switchboard().serve_gpus(*session, gpus);
  });
}

void SlowPathLink::forget(SessionRef session, bool tell_peer) {
  post([session = std::move(session), tell_peer](SlowPath& slow) {
    slow.switchboard().forget(*session, tell_peer);
  });
}

}  // namespace railyard
