#include "ib_pmd/note_exchange.hpp"

#include <bit>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "lcore/eal.hpp"
#include "lcore/thread.hpp"

namespace railyard::ib {
namespace {

using namespace std::chrono_literals;

constexpr std::uint8_t routed_hop_limit = 64;
constexpr Duration first_look_at_scout = 50us;
constexpr Duration longest_between_looks = 10ms;

/// Connects the lane's queue pair, which `own` describes, and has it tell the peer when it stops.
Status connect_lane(const LocalEnd& local, ConnectedQp& qp, const Note& own, const Note& peers,
                    std::uint64_t node) {
  qp.peer_tag = peers.tag;
  Note closed = own;
  closed.kind = Note::Kind::closed;
  qp.send_closed = [&context = local.context, inbox = local.context.loop.inbox(), closed, node] {
    // The context lasts for as long as the loop runs tasks.
    inbox->post([&context, closed, node] { closed.send(context, node); });
  };
  return peers.connect(local, qp.pair(), own);
}

/// Has the kernel look up the next hop's Ethernet address, which can take it a second. Returns an
/// errno.
int find_next_hop(const verbs::Device& device, ibv_ah_attr way) {
  const std::unique_ptr<ibv_ah, verbs::Deleter<ibv_destroy_ah>> handle(
      ibv_create_ah(device.domain(), &way));
  return handle ? 0 : errno;
}

}  // namespace

/// The connecting side: it finds a path, scouts it, sends the request and takes the answer.
class NoteExchange::NoteAttempt final : public pmd::Attempt {
 public:
  NoteAttempt(const NoteExchange& exchange, std::shared_ptr<pmd::Port> port,
              const pmd::Route& route, const Metadata& peer, Bytes ticket, OnConnection on_done)
      : local_(exchange.local_),
        attempts_(exchange.attempts_),
        port_(std::move(port)),
        node_(route.peer),
        peer_(peer),
        ticket_(ticket.begin(), ticket.end()),
        on_done_(std::move(on_done)),
        path_(local_->context.path_records, local_->address.fabric, local_->settings),
        request_{.to = peer.rail_id,
                 .from = local_->metadata.rail_id,
                 .lane_index = static_cast<std::uint8_t>(route.lane_index)} {}
  ~NoteAttempt() override { withdraw(); }

  void begin() {
    cache_deadline_ = local_->context.loop.now() + local_->context.connect_timeout / 4;
    after({}, &NoteAttempt::find_path);
  }

  /// The kernel refuses a request whose answer it would route through another interface, as when
  /// rails share a subnet, and an IP network can fail where the fabric beneath it works.
  void begin_with(const ConnectByCm& by_cm) {
    by_cm_ = by_cm([this](Result<pmd::Connection> made) {
      if (made || made.error().code() != Errc::unreachable) {
        finish(std::move(made));
        return;
      }
      cm_failure_ = made.error();
      by_cm_.reset();
      begin();
    });
  }

  void on_answer(std::uint64_t node, const Note& answer, Bytes rest) {
    if (node != node_) {
      return;
    }
    if (answer.kind == Note::Kind::refusal) {
      give_up(Error(errc_from_wire(answer.code), printable(as_text(rest))));
    } else if (answer.kind == Note::Kind::scout_ready && request_.kind == Note::Kind::scout) {
      const Status ready = answer.connect(*local_, scout_->pair(), request_);
      go_on(ready ? scout_->send() : ready, first_look_at_scout, &NoteAttempt::look_at_scout);
    } else if (answer.kind == Note::Kind::accept && request_.kind == Note::Kind::request) {
      take_lane(answer, rest);
    }
  }

 private:
  using Stage = Status (NoteAttempt::*)();

  void after(Duration wait, Stage stage) {
    timer_ = local_->context.loop.after(wait, [this, stage] {
      if (const Status done = (this->*stage)(); !done) {
        give_up(done.error());
      }
    });
  }
  void go_on(const Status& so_far, Duration wait, Stage stage) {
    so_far ? after(wait, stage) : give_up(so_far.error());
  }

  Status find_path() {
    const auto port = local_->device->port(local_->port_number);
    const std::uint16_t own = local_->address.pkey != 0 ? local_->address.pkey : any_pkey;
    const auto partition =
        port ? find_pkey(*local_, *port, local_->settings.pkey.value_or(own)) : port.error();
    if (!partition) {
      return partition.error();
    }
    const auto cached = path_.choose(local_->metadata.gid, peer_.gid, partition->pkey);
    if (cached.try_again() && local_->context.loop.now() < cache_deadline_) {
      after(CachedPath::poll_interval, &NoteAttempt::find_path);
      return {};
    }
    request_.pkey = partition->pkey;
    cached ? take_record(*cached) : take_default_path(*port);
    if (local_->address.fabric == Fabric::infiniband) {
      return ask_for_scout();
    }
    return find_next_hop_in_background(request_.way_to(peer_.gid, *local_, *port));
  }

  void take_record(const PathRecord& record) {
    request_.slid = record.slid;
    request_.dlid = record.dlid;
    request_.mtu = static_cast<std::uint8_t>(std::bit_width(record.mtu / 256U));
    request_.sl = record.sl;
    request_.rate = record.rate;
    request_.hop_limit = record.hop_limit;
    request_.traffic_class = record.traffic_class;
  }

  /// A manager routes each of a port's LIDs by another way, so lanes take them in turn.
  void take_default_path(const ibv_port_attr& port) {
    const unsigned offset = request_.lane_index % (1U << std::min(port.lmc, peer_.lmc));
    request_.slid = static_cast<std::uint16_t>(port.lid + offset);
    request_.dlid = static_cast<std::uint16_t>(peer_.lid + offset);
    request_.mtu = static_cast<std::uint8_t>(port.active_mtu);
    request_.hop_limit = local_->address.fabric != Fabric::infiniband ? routed_hop_limit : 0;
  }

  /// Otherwise connecting the scout would do that, and hold up the slow path. Each look-up has its
  /// own thread, so that none waits behind those for peers that cannot be reached.
  Status find_next_hop_in_background(const ibv_ah_attr& way) {
    auto look_up = [device = local_->device, way, inbox = local_->context.loop.inbox(),
                    waiting = std::weak_ptr(self_)]() mutable {
      const int error = find_next_hop(*device, way);
      device.reset();
      inbox->post([waiting, error] {
        if (const auto self = waiting.lock()) {
          (*self)->on_next_hop(error);
        }
      });
    };
    auto thread = start_thread("railyard-arp", library_cpus(), std::move(look_up));
    if (!thread) {
      return thread.error();
    }
    thread->detach();
    return {};
  }

  void on_next_hop(int error) {
    go_on(error == 0 ? Status() : unreachable(errno_text(error)), {}, &NoteAttempt::ask_for_scout);
  }

  Status ask_for_scout() {
    auto pending = PendingRcLane::create(port_);
    auto scout = pending ? Scout::create(local_->device) : pending.error();
    if (!scout) {
      return scout.error();
    }
    pending_ = std::move(*pending);
    scout_ = std::move(*scout);
    request_.tag = pending_->token();
    (*attempts_)[request_.tag] = this;
    ask(Note::Kind::scout, scout_->pair(), {});
    if (cm_failure_) {
      // The peer's rail may have gone, or discovery be down, and the caller should hear why soon.
      timer_ = local_->context.loop.after(local_->context.connect_timeout / 4,
                                          [this] { finish(*cm_failure_); });
    }
    return {};
  }

  Status look_at_scout() {
    const auto status = scout_->poll();
    if (!status) {
      between_looks_ = std::min(2 * between_looks_, longest_between_looks);
      after(between_looks_, &NoteAttempt::look_at_scout);
      return {};
    }
    if (*status != IBV_WC_SUCCESS) {
      path_.report_failure();
      return unreachable(ibv_wc_status_str(*status));
    }
    scout_.reset();
    ask(Note::Kind::request, pending_->pair(), ticket_);
    return {};
  }

  void ask(Note::Kind kind, const QueuePair& pair, Bytes rest) {
    request_.kind = kind;
    request_.describe(*local_, pair);
    request_.send(local_->context, node_, rest);
  }

  void take_lane(const Note& answer, Bytes ticket) {
    auto lane = pending_->make_lane(*local_, {}, answer.tag);
    pending_.reset();
    lane->qp().set_path(path_);
    if (const Status ready = connect_lane(*local_, lane->qp(), request_, answer, node_); !ready) {
      give_up(ready.error());
      return;
    }
    if (cm_failure_ && !std::exchange(local_->has_bypassed_cm, true)) {
      log(LogLevel::info, "{} has connected over discovery, since rdma_cm failed: {}",
          local_->name(), cm_failure_->detail());
    }
    finish(pmd::Connection{std::move(lane), {ticket.begin(), ticket.end()}});
  }

  [[nodiscard]] Error unreachable(std::string_view cause) const {
    return fail(Errc::unreachable,
                "no packet reaches {} from {}: {}; check that both ports are on one fabric",
                peer_.gid.to_string(), local_->name(), cause);
  }

  /// After rdma_cm, only a new reason is worth giving. That try may have used up the ticket.
  void give_up(const Error& reason) {
    const bool is_new = reason.code() != Errc::unreachable && reason.code() != Errc::auth_failed;
    finish(is_new ? reason : cm_failure_.value_or(reason));
  }

  /// Stops hearing answers, and lets the peer free what it holds for a lane that was not made.
  void withdraw() {
    if (request_.kind == Note::Kind{}) {
      return;
    }
    attempts_->erase(request_.tag);
    if (pending_) {
      request_.kind = Note::Kind::closed;
      request_.send(local_->context, node_);
    }
    request_.kind = {};
  }

  /// The callback may destroy this.
  void finish(Result<pmd::Connection> result) {
    withdraw();
    timer_.reset();
    scout_.reset();
    pending_.reset();
    port_.reset();
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  std::shared_ptr<LocalEnd> local_;
  std::shared_ptr<Attempts> attempts_;
  std::shared_ptr<pmd::Port> port_;
  std::uint64_t node_;
  Metadata peer_;
  Buffer ticket_;
  OnConnection on_done_;
  CachedPath path_;
  Note request_;  ///< its kind is that of the note that awaits an answer, if any does

  std::unique_ptr<pmd::Attempt> by_cm_;
  std::optional<Error> cm_failure_;
  Deadline cache_deadline_{};
  std::unique_ptr<PendingRcLane> pending_;
  std::optional<Scout> scout_;
  Duration between_looks_ = first_look_at_scout;
  Subscription timer_;
  /// It is shared only so that a task can tell whether this has gone.
  std::shared_ptr<NoteAttempt*> self_ = std::make_shared<NoteAttempt*>(this);
};

std::unique_ptr<pmd::Attempt> NoteExchange::connect(std::shared_ptr<pmd::Port> port,
                                                    const pmd::Route& route, const Metadata& peer,
                                                    Bytes ticket, const ConnectByCm& by_cm,
                                                    OnConnection on_done) {
  auto attempt = std::make_unique<NoteAttempt>(*this, std::move(port), route, peer, ticket,
                                               std::move(on_done));
  by_cm ? attempt->begin_with(by_cm) : attempt->begin();
  return attempt;
}

void NoteExchange::on_note(std::uint64_t node, Bytes bytes) {
  Decoder decoder(bytes);
  const auto note = decoder.get<Note>();
  if (!decoder.ok() || note.to != local_->metadata.rail_id) {
    return;
  }
  Status accepted;
  if (note.kind == Note::Kind::scout) {
    accepted = answer_scout(node, note);
  } else if (note.kind == Note::Kind::request) {
    answering_.erase({note.from, note.tag});
    accepted = accept(node, note, decoder.rest());
  } else if (note.kind == Note::Kind::closed) {
    answering_.erase({note.from, note.tag});
    for (ConnectedQp* qp = local_->qps.front(); qp != nullptr; qp = local_->qps.next(*qp)) {
      if (qp->send_closed && qp->peer_tag == note.tag) {
        qp->on_peer_closed();
      }
    }
  } else if (const auto attempt = attempts_->find(note.answers); attempt != attempts_->end()) {
    attempt->second->on_answer(node, note, decoder.rest());
  }
  if (!accepted) {
    Note refusal = note.reply(Note::Kind::refusal);
    refusal.code = static_cast<std::uint8_t>(accepted.error().code());
    refusal.send(local_->context, node, as_bytes(accepted.error().detail().substr(0, 1024)));
  }
}

Status NoteExchange::answer_scout(std::uint64_t node, const Note& request) {
  if (!rail_.describe().up) {
    return fail(Errc::unreachable, "the peer's {} is down; see its status", local_->name());
  }
  auto scout = Scout::create(local_->device);
  if (!scout) {
    return scout.error();
  }
  Note answer = request.reply(Note::Kind::scout_ready);
  answer.describe(*local_, scout->pair());
  if (Status ready = request.connect(*local_, scout->pair(), answer); !ready) {
    return ready;
  }
  const std::pair key(request.from, request.tag);
  auto expiry = local_->context.loop.after(local_->context.connect_timeout,
                                           [this, key] { answering_.erase(key); });
  answering_.insert_or_assign(key, Answering{std::move(*scout), std::move(expiry)});
  answer.send(local_->context, node);
  return {};
}

Status NoteExchange::accept(std::uint64_t node, const Note& request, Bytes ticket) {
  const auto admission = local_->admit(rail_, ticket);
  const auto pending = admission ? PendingRcLane::create(admission->port) : admission.error();
  if (!pending) {
    return pending.error();
  }
  Note answer = request.reply(Note::Kind::accept);
  answer.tag = (*pending)->token();
  answer.describe(*local_, (*pending)->pair());
  auto lane = (*pending)->make_lane(*local_, {}, request.tag);
  if (Status ready = connect_lane(*local_, lane->qp(), answer, request, node); !ready) {
    return ready;
  }
  answer.send(local_->context, node, admission->ticket);
  admission->on_lane(std::move(lane));
  return {};
}

}  // namespace railyard::ib
