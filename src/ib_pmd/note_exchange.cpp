#include "ib_pmd/note_exchange.hpp"

#include <bit>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "ib_pmd/bring_up.hpp"
#include "path_cache/record.hpp"

namespace railyard::ib {

/// A note's little-endian header. A ticket follows a request or an acceptance, and a text a
/// refusal.
struct NoteExchange::Note {
  enum class Kind : std::uint8_t { request = 1, accept, refusal, closed };

  /// Makes the answer, which describes the same path from its other end.
  [[nodiscard]] Note reply(Kind answer) const {
    Note back = *this;
    back.kind = answer;
    std::swap(back.to, back.from);
    std::swap(back.slid, back.dlid);
    back.answers = tag;
    return back;
  }
  void send(pmd::RailContext& context, std::uint64_t node, Bytes rest = {}) const {
    context.send_note(node, Encoder().put(*this).append(rest).bytes());
  }
  /// Fills in the sender's end.
  void describe(const LocalEnd& local, const PendingRcLane& pending);
  /// Connects `qp`, which `own` describes, to the sender's queue pair.
  Status connect(const LocalEnd& local, ConnectedQp& qp, const Note& own, std::uint64_t node) const;

  std::uint64_t to = 0;  ///< a `Metadata::rail_id`
  std::uint64_t from = 0;
  Gid gid{};                  ///< the sender's
  std::uint32_t tag = 0;      ///< the lane's token at the sender
  std::uint32_t answers = 0;  ///< the request's tag
  std::uint32_t pair = 0;
  std::uint32_t psn = 0;
  std::uint16_t slid = 0;
  std::uint16_t dlid = 0;
  std::uint16_t pkey = 0;
  Kind kind{};
  std::uint8_t code = 0;  ///< a refusal's `Errc`
  std::uint8_t mtu = 0;
  std::uint8_t sl = 0;
  std::uint8_t rate = 0;
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t reads_served = 0;
  std::uint16_t reserved = 0;
};

namespace {

constexpr std::uint32_t psn_mask = 0xff'ffff;

/// Returns the index and value of the P_Key entry to use for the wanted partition.
Result<std::pair<std::uint16_t, std::uint16_t>> find_pkey(const LocalEnd& local,
                                                          const ibv_port_attr& port,
                                                          std::uint16_t wanted) {
  std::vector<std::uint16_t> table(port.pkey_tbl_len);
  for (int index = 0; std::uint16_t& pkey : table) {
    __be16 entry = 0;
    ibv_query_pkey(local.device->context(), local.port_number, index++, &entry);
    pkey = be16toh(entry);
  }
  if (const auto index = choose_pkey(table, wanted)) {
    return std::pair(*index, table[*index]);
  }
  return fail(Errc::unreachable,
              "{} is not in partition {:#x}; set pkey to one that both ports have", local.name(),
              path_cache::partition_of(wanted));
}

}  // namespace

void NoteExchange::Note::describe(const LocalEnd& local, const PendingRcLane& pending) {
  gid = local.metadata.gid;
  tag = pending.token();
  pair = pending.pair().get()->qp_num;
  psn = random_value<std::uint32_t>() & psn_mask;
  mtu = std::min<std::uint8_t>(mtu, local.settings.mtu);
  reads_served = ReadDepths::of(*local.device).responder;
}

Status NoteExchange::Note::connect(const LocalEnd& local, ConnectedQp& qp, const Note& own,
                                   std::uint64_t node) const {
  qp.peer_tag = tag;
  Note closed = own;
  closed.kind = Kind::closed;
  qp.send_closed = [&context = local.context, inbox = local.context.loop.inbox(), closed, node] {
    // The context lasts for as long as the loop runs tasks.
    inbox->post([&context, closed, node] { closed.send(context, node); });
  };
  const auto port = local.device->port(local.port_number);
  const auto partition = port ? find_pkey(local, *port, own.pkey) : port.error();
  if (!partition) {
    return partition.error();
  }
  if (mtu < IBV_MTU_256 || mtu > IBV_MTU_4096 || (tag & token_flags) != 0) {
    return Error(Errc::protocol, "the peer's description of its queue pair is malformed");
  }
  const auto source = [&](ibv_qp_attr& attributes) -> Result<int> {
    if (attributes.qp_state == IBV_QPS_INIT) {
      attributes.pkey_index = partition->first;
      attributes.port_num = local.port_number;
      return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    }
    if (attributes.qp_state == IBV_QPS_RTS) {
      attributes.sq_psn = own.psn;
      attributes.max_rd_atomic = reads_served;
      return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
             IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    }
    ibv_ah_attr& path = attributes.ah_attr;
    path.dlid = own.dlid;
    path.sl = own.sl;
    path.src_path_bits = static_cast<std::uint8_t>(own.slid & ((1U << port->lmc) - 1));
    path.static_rate = own.rate;
    path.port_num = local.port_number;
    path.is_global = own.hop_limit > 1 || (port->flags & IBV_QPF_GRH_REQUIRED) != 0 ? 1 : 0;
    path.grh.dgid = path_cache::raw_gid(gid);
    path.grh.hop_limit = own.hop_limit;
    path.grh.traffic_class = own.traffic_class;
    attributes.path_mtu = static_cast<ibv_mtu>(own.mtu);
    attributes.dest_qp_num = pair;
    attributes.rq_psn = psn & psn_mask;
    attributes.max_dest_rd_atomic = own.reads_served;
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  };
  const auto ready = bring_up(local, qp.pair(), static_cast<ibv_mtu>(mtu), source);
  return ready ? Status() : ready.error();
}

/// The connecting side: it finds a path, sends the request and takes the answer.
class NoteExchange::NoteAttempt final : public pmd::Attempt {
 public:
  NoteAttempt(const NoteExchange& exchange, std::unique_ptr<PendingRcLane> pending,
              std::uint64_t node, const Metadata& peer, Bytes ticket, OnConnection on_done)
      : local_(exchange.local_),
        attempts_(exchange.attempts_),
        pending_(std::move(pending)),
        tag_(pending_->token()),
        node_(node),
        peer_(peer),
        ticket_(ticket.begin(), ticket.end()),
        on_done_(std::move(on_done)),
        path_(local_->context.path_records, Fabric::infiniband, local_->settings),
        cache_deadline_(local_->context.loop.now() + local_->context.connect_timeout / 4) {
    (*attempts_)[tag_] = this;
    ask_after({});
  }
  ~NoteAttempt() override {
    attempts_->erase(tag_);
    if (pending_ && request_.kind == Note::Kind::request) {
      request_.kind = Note::Kind::closed;
      request_.send(local_->context, node_);
    }
  }

  void on_answer(std::uint64_t node, const Note& answer, Bytes rest) {
    if (node != node_ || !pending_ || request_.kind != Note::Kind::request) {
      return;
    }
    if (answer.kind == Note::Kind::refusal) {
      finish(Error(errc_from_wire(answer.code), printable(as_text(rest))));
      return;
    }
    auto lane = pending_->make_lane(*local_, {}, answer.tag);
    lane->qp().set_path(path_);
    if (const Status ready = answer.connect(*local_, lane->qp(), request_, node_); !ready) {
      finish(ready.error());
    } else {
      finish(pmd::Connection{std::move(lane), {rest.begin(), rest.end()}});
    }
  }

 private:
  void ask_after(Duration wait) {
    timer_ = local_->context.loop.after(wait, [this] {
      if (const Status asked = ask(); !asked) {
        finish(asked.error());
      }
    });
  }

  Status ask() {
    const auto port = local_->device->port(local_->port_number);
    const auto partition =
        port ? find_pkey(*local_, *port, local_->settings.pkey.value_or(any_pkey)) : port.error();
    if (!partition) {
      return partition.error();
    }
    const auto cached = path_.choose(local_->metadata.gid, peer_.gid, partition->second);
    if (cached.try_again() && local_->context.loop.now() < cache_deadline_) {
      ask_after(CachedPath::poll_interval);
      return {};
    }
    // With no record, the ports' own attributes describe the default path.
    request_ = {.to = peer_.rail_id,
                .from = local_->metadata.rail_id,
                .slid = cached ? cached->slid : port->lid,
                .dlid = cached ? cached->dlid : peer_.lid,
                .pkey = partition->second,
                .kind = Note::Kind::request,
                .mtu = static_cast<std::uint8_t>(port->active_mtu)};
    if (cached) {
      request_.mtu = static_cast<std::uint8_t>(std::bit_width(cached->mtu / 256U));
      request_.sl = cached->sl;
      request_.rate = cached->rate;
      request_.hop_limit = cached->hop_limit;
      request_.traffic_class = cached->traffic_class;
    }
    request_.describe(*local_, *pending_);
    request_.send(local_->context, node_, ticket_);
    return {};
  }

  /// The callback may destroy this.
  void finish(Result<pmd::Connection> result) {
    pending_.reset();
    const auto on_done = std::move(on_done_);
    on_done(std::move(result));
  }

  std::shared_ptr<LocalEnd> local_;
  std::shared_ptr<Attempts> attempts_;
  std::unique_ptr<PendingRcLane> pending_;
  std::uint32_t tag_;
  std::uint64_t node_;
  Metadata peer_;
  Buffer ticket_;
  OnConnection on_done_;
  CachedPath path_;
  Deadline cache_deadline_;
  Note request_;
  Subscription timer_;
};

std::unique_ptr<pmd::Attempt> NoteExchange::connect(std::shared_ptr<pmd::Port> port,
                                                    std::uint64_t node, const Metadata& peer,
                                                    Bytes ticket, OnConnection on_done) {
  auto pending = PendingRcLane::create(std::move(port));
  if (!pending) {
    return failed_attempt(local_->context.loop, pending.error(), std::move(on_done));
  }
  return std::make_unique<NoteAttempt>(*this, std::move(*pending), node, peer, ticket,
                                       std::move(on_done));
}

void NoteExchange::on_note(std::uint64_t node, Bytes bytes) {
  static_assert(sizeof(Note) == 64);
  Decoder decoder(bytes);
  const auto note = decoder.get<Note>();
  if (!decoder.ok() || note.to != local_->metadata.rail_id) {
    return;
  }
  if (note.kind == Note::Kind::request) {
    if (const Status accepted = accept(node, note, decoder.rest()); !accepted) {
      Note refusal = note.reply(Note::Kind::refusal);
      refusal.code = static_cast<std::uint8_t>(accepted.error().code());
      refusal.send(local_->context, node, as_bytes(accepted.error().detail().substr(0, 1024)));
    }
  } else if (note.kind == Note::Kind::closed) {
    for (ConnectedQp* qp = local_->qps.front(); qp != nullptr; qp = local_->qps.next(*qp)) {
      if (qp->send_closed && qp->peer_tag == note.tag) {
        qp->on_peer_closed();
      }
    }
  } else if (const auto attempt = attempts_->find(note.answers);
             attempt != attempts_->end() && note.kind <= Note::Kind::refusal) {
    attempt->second->on_answer(node, note, decoder.rest());
  }
}

Status NoteExchange::accept(std::uint64_t node, const Note& request, Bytes ticket) {
  const auto port = local_->device->port(local_->port_number);
  const auto admission = port ? local_->context.admit(rail_, ticket) : port.error();
  const auto pending = admission ? PendingRcLane::create(admission->port) : admission.error();
  if (!pending) {
    return pending.error();
  }
  Note answer = request.reply(Note::Kind::accept);
  answer.mtu = std::min<std::uint8_t>(answer.mtu, port->active_mtu);
  answer.describe(*local_, **pending);
  auto lane = (*pending)->make_lane(*local_, {}, request.tag);
  if (Status ready = request.connect(*local_, lane->qp(), answer, node); !ready) {
    return ready;
  }
  answer.send(local_->context, node, admission->ticket);
  admission->on_lane(std::move(lane));
  return {};
}

}  // namespace railyard::ib
