#include "ib_pmd/note_exchange.hpp"

#include <bit>

#include "base/errors.hpp"
#include "base/log.hpp"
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

/// The connecting side: it finds a path, scouts it, sends the request and takes the answer.
class NoteCarrier final : public pmd::Carrier {
 public:
  NoteCarrier(pmd::Request& request, LocalEnd& local, const Metadata& peer)
      : pmd::Carrier(request),
        local_(local),
        node_(request.route().peer),
        peer_(peer),
        path_(local.new_path()),
        note_{.to = peer.rail_id,
              .from = local.metadata.rail_id,
              .lane_index = static_cast<std::uint8_t>(request.route().lane_index)} {}

  /// Lets the peer free what it holds for a lane that was not made.
  ~NoteCarrier() override {
    if (pending_) {
      note_.kind = Note::Kind::closed;
      note_.send(local_.context, node_);
    }
  }

  Status start() override {
    cache_deadline_ = request_.loop().now() + local_.context.connect_timeout / 4;
    return find_path();
  }

  void on_answer(std::uint64_t node, const Note& answer, const Result<Bytes>& ticket) {
    if (node != node_) {
      return;
    }
    if (!ticket) {
      request_.finish(ticket.error());
    } else if (note_.kind == Note::Kind::request) {
      request_.finish(make_lane(answer), *ticket);
    } else if (const Status sent = send_scout(answer); !sent) {
      request_.finish(sent.error());
    }
  }

 private:
  Status find_path() {
    const auto port = local_.device->port(local_.port_number);
    const std::uint16_t own = local_.address.pkey != 0 ? local_.address.pkey : any_pkey;
    const auto partition =
        port ? find_pkey(local_, *port, local_.settings.pkey.value_or(own)) : port.error();
    if (!partition) {
      return partition.error();
    }
    const auto cached = path_.choose(local_.metadata.gid, peer_.gid, partition->pkey);
    if (cached.try_again() && local_.context.loop.now() < cache_deadline_) {
      request_.after(CachedPath::poll_interval, [this] { return find_path(); });
      return {};
    }
    note_.pkey = partition->pkey;
    cached ? take_record(*cached) : take_default_path(*port);
    if (local_.address.fabric == Fabric::infiniband) {
      return ask_for_scout();
    }
    return find_next_hop_in_background(note_.way_to(peer_.gid, local_, *port));
  }

  void take_record(const PathRecord& record) {
    note_.slid = record.slid;
    note_.dlid = record.dlid;
    note_.mtu = static_cast<std::uint8_t>(std::bit_width(record.mtu / 256U));
    note_.sl = record.sl;
    note_.rate = record.rate;
    note_.hop_limit = record.hop_limit;
    note_.traffic_class = record.traffic_class;
  }

  /// A manager routes each of a port's LIDs by another way, so lanes take them in turn.
  void take_default_path(const ibv_port_attr& port) {
    const unsigned offset = note_.lane_index % (1U << std::min(port.lmc, peer_.lmc));
    note_.slid = static_cast<std::uint16_t>(port.lid + offset);
    note_.dlid = static_cast<std::uint16_t>(peer_.lid + offset);
    note_.mtu = static_cast<std::uint8_t>(port.active_mtu);
    note_.hop_limit = local_.address.fabric != Fabric::infiniband ? routed_hop_limit : 0;
  }

  /// Otherwise connecting the scout would do that, and hold up the slow path. Each look-up has its
  /// own thread, so that none waits behind those for peers that cannot be reached.
  Status find_next_hop_in_background(const ibv_ah_attr& way) {
    auto look_up = [device = local_.device, way, inbox = local_.context.loop.inbox(),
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
    request_.after({}, [this, error] {
      return error == 0 ? ask_for_scout() : unreachable(errno_text(error));
    });
  }

  Status ask_for_scout() {
    auto pending = PendingRcLane::create(request_.port());
    auto scout = pending ? Scout::create(local_.device) : pending.error();
    if (!scout) {
      return scout.error();
    }
    pending_ = std::move(*pending);
    scout_ = std::move(*scout);
    key = note_.tag = pending_->token();
    ask(Note::Kind::scout, scout_->pair());
    if (request_.earlier_failure()) {
      // The peer's rail may have gone, or discovery be down, and the caller should hear why soon.
      request_.after(local_.context.connect_timeout / 4,
                     [this] { return *request_.earlier_failure(); });
    }
    return {};
  }

  Status send_scout(const Note& answer) {
    request_.after(between_looks_, [this] { return look_at_scout(); });
    const Status ready = answer.connect(local_, scout_->pair(), note_);
    return ready ? scout_->send() : ready;
  }

  Status look_at_scout() {
    const auto status = scout_->poll();
    if (!status) {
      between_looks_ = std::min(2 * between_looks_, longest_between_looks);
      request_.after(between_looks_, [this] { return look_at_scout(); });
      return {};
    }
    if (*status != IBV_WC_SUCCESS) {
      path_.report_failure();
      return unreachable(ibv_wc_status_str(*status));
    }
    scout_.reset();
    ask(Note::Kind::request, pending_->pair());
    return {};
  }

  void ask(Note::Kind kind, const QueuePair& pair) {
    note_.kind = kind;
    note_.describe(local_, pair);
    note_.send(local_.context, node_, pmd::encode_ticket(request_.ticket()));
  }

  pmd::MadeLane make_lane(const Note& answer) {
    auto lane = std::exchange(pending_, {})->make_lane(local_, {}, answer.tag);
    lane->qp().set_path(path_);
    if (const Status ready = connect_lane(local_, lane->qp(), note_, answer, node_); !ready) {
      return ready.error();
    }
    if (request_.earlier_failure() && !std::exchange(local_.has_bypassed_cm, true)) {
      log(LogLevel::info, "{} has connected over discovery, since rdma_cm failed: {}",
          local_.name(), request_.earlier_failure()->detail());
    }
    return lane;
  }

  [[nodiscard]] Error unreachable(std::string_view cause) const {
    return fail(Errc::unreachable,
                "no packet reaches {} from {}: {}; check that both ports are on one fabric",
                peer_.gid.to_string(), local_.name(), cause);
  }

  LocalEnd& local_;
  std::uint64_t node_;
  Metadata peer_;
  CachedPath path_;
  Note note_;  ///< the last that was sent

  Deadline cache_deadline_{};
  std::unique_ptr<PendingRcLane> pending_;
  std::optional<Scout> scout_;
  Duration between_looks_ = first_look_at_scout;
  /// It is shared only so that a task can tell whether this has gone.
  std::shared_ptr<NoteCarrier*> self_ = std::make_shared<NoteCarrier*>(this);
};

}  // namespace

Status NoteExchange::add_carrier(pmd::Request& request, const Metadata& peer) {
  return request.add_carrier<NoteCarrier>(local_, peer);
}

void NoteExchange::on_note(std::uint64_t node, Bytes bytes) {
  Decoder decoder(bytes);
  const auto note = decoder.get<Note>();
  if (!decoder.ok() || note.to != local_.metadata.rail_id) {
    return;
  }
  const auto ticket = pmd::decode_ticket(decoder.rest());
  Status accepted;
  if (note.kind == Note::Kind::answer) {
    if (auto* const carrier = handshakes_.find<NoteCarrier>(note.answers)) {
      carrier->on_answer(node, note, ticket);
    }
  } else if (scouts_.erase({note.from, note.tag}); note.kind == Note::Kind::closed) {
    for (ConnectedQp& qp : local_.qps) {
      if (qp.send_closed && qp.peer_tag == note.tag) {
        qp.on_peer_closed();
      }
    }
  } else if (!ticket) {
    accepted = ticket.error();
  } else if (note.kind == Note::Kind::scout) {
    accepted = answer_scout(node, note, *ticket);
  } else if (note.kind == Note::Kind::request) {
    accepted = handshakes_.accept(
        *ticket, [&](const pmd::Admission& admission) { return accept(node, note, admission); });
  }
  if (!accepted) {
    note.reply().send(local_.context, node, pmd::encode_refusal(accepted.error()));
  }
}

Status NoteExchange::answer_scout(std::uint64_t node, const Note& request, Bytes ticket) {
  if (!handshakes_.rail().describe().up) {
    return fail(Errc::unreachable, "the peer's {} is down; see its status", local_.name());
  }
  auto scout = Scout::create(local_.device);
  if (!scout) {
    // The node hears of this as of any lane that cannot be built, and may make room.
    return handshakes_.accept(ticket, [&](const pmd::Admission&) { return scout.error(); });
  }
  Note answer = request.reply();
  answer.describe(local_, scout->pair());
  if (Status ready = request.connect(local_, scout->pair(), answer); !ready) {
    return ready;
  }
  scouts_.add({request.from, request.tag}, std::move(*scout));
  answer.send(local_.context, node, pmd::encode_ticket({}));
  return {};
}

pmd::MadeLane NoteExchange::accept(std::uint64_t node, const Note& request,
                                   const pmd::Admission& admission) {
  const auto pending = PendingRcLane::create(admission.port);
  if (!pending) {
    return pending.error();
  }
  Note answer = request.reply();
  answer.tag = (*pending)->token();
  answer.describe(local_, (*pending)->pair());
  auto lane = (*pending)->make_lane(local_, {}, request.tag);
  if (const Status ready = connect_lane(local_, lane->qp(), answer, request, node); !ready) {
    return ready.error();
  }
  answer.send(local_.context, node, pmd::encode_ticket(admission.ticket));
  return lane;
}

}  // namespace railyard::ib
