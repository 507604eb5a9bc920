#include "session/target.hpp"

#include <array>

#include "session/session_core.hpp"

namespace railyard {
namespace {

void confirm(const std::vector<Confirmation>& confirmations) {
  for (const Confirmation& confirmation : confirmations) {
    *confirmation = true;
  }
}

/// The bytes that these pieces ask for; nothing if they are malformed or ask too much.
std::optional<std::size_t> requested_bytes(Bytes pieces) {
  if (pieces.size() % sizeof(wire::Piece) != 0 ||
      pieces.size() > pmd::max_copies * sizeof(wire::Piece)) {
    return std::nullopt;
  }
  std::size_t total = 0;
  for (Decoder decoder(pieces); !decoder.rest().empty();) {
    const std::uint64_t size = decoder.get<wire::Piece>().size;
    if (size > Link::slice_size - total) {
      return std::nullopt;
    }
    total += size;
  }
  return total;
}

}  // namespace

class Target::LaneBorrower final : public Borrower,
                                   public std::enable_shared_from_this<LaneBorrower> {
 public:
  LaneBorrower(Target& target, const Path& path)
      : session_(target.session_), target_(target), lane_(path.id), gate_(path.gate) {}

  [[nodiscard]] const std::shared_ptr<pmd::Gate>& gate() const override { return gate_; }

  void recall(pmd::GroupMask groups, Confirmation confirmation) override {
    if (session_->host().owner().is_caller()) {
      // Not by mail, so that it goes out ahead of whatever the application does next.
      queue(groups, confirmation);
    } else {
      session_->host().loop().mailbox().post(
          [self = shared_from_this(), groups, confirmation] { self->queue(groups, confirmation); });
    }
  }

 private:
  void queue(pmd::GroupMask groups, const Confirmation& confirmation) {
    const bool lane_open = target_.link_.paths().find(lane_) != nullptr;
    if (lane_open) {
      target_.recall_groups_ |= groups;
      session_->schedule();
    }
    if (confirmation && lane_open) {
      target_.to_recall_.push_back(confirmation);
    } else if (confirmation) {
      *confirmation = true;
    }
  }

  SessionRef session_;
  Target& target_;
  LaneId lane_;
  std::shared_ptr<pmd::Gate> gate_;
};

Target::Job* Target::add(wire::Kind kind, Bytes bytes, unsigned credits) {
  Job* const job = jobs_.add(*session_.host().blocks(), bytes);
  if (job == nullptr) {
    session_.abort(Errc::no_memory);
    return nullptr;
  }
  job->kind = kind;
  job->credits = credits;
  return job;
}

void Target::on_request(const Arrival& arrival) {
  Job* const job = add(arrival.kind, arrival.body(), arrival.credits);
  if (job == nullptr) {
    return;
  }
  // From the copy, which the peer cannot change.
  Decoder decoder(job->bytes);
  if (job->kind == wire::Kind::look_up) {
    if (job->bytes.size() != sizeof(wire::LookUp)) {
      session_.protocol_error("a key look-up is malformed");
    }
    return;
  }
  const auto request = decoder.get<wire::Request>();
  job->operation = request.operation;
  job->lane = request.lane;
  job->bytes = decoder.rest();
  job->last = (arrival.flags & wire::flag::last) != 0;
  if (job->kind == wire::Kind::put_shared) {
    on_shared_put(*job, decoder);
    return;
  }
  if (job->kind == wire::Kind::get && job->bytes.empty()) {
    job->refusal = flush_devices();
  }
  const auto total = requested_bytes(job->bytes);
  if (!decoder.ok() || !total || !link_.charge(wire::surcharge(*total))) {
    session_.protocol_error("a put or get is malformed, or broke the credit limit");
    return;
  }
  job->credits += wire::surcharge(*total);
}

void Target::on_put(const Landing& landing, bool last, unsigned credits) {
  if (!last && !landing.refusal && landing.delivery == nullptr) {
    link_.release(credits);
  } else if (Job* const job = add(wire::Kind::put, {}, credits)) {
    job->operation = landing.where.id;
    job->last = last;
    job->refusal = landing.refusal;
    job->began = landing.moved != 0;
    if (landing.delivery != nullptr) {
      deliver(*job, landing.where.key, landing.where.offset, *landing.delivery);
    }
  }
}

bool Target::pump() {
  if (recall_groups_ != 0 && !recalling_ &&
      link_.send(wire::Kind::recall, bytes_of(recall_groups_))) {
    recall_groups_ = 0;
    recalling_ = std::exchange(to_recall_, {});
  }
  std::size_t moved = 0;
  while (Job* const job = jobs_.front()) {
    if (moved >= Link::turn_size || !session_.may_send()) {
      return true;
    }
    if (job->kind == wire::Kind::put_from && !job->bytes.empty()) {
      moved += read_pieces(*job);
    }
    if (job->kind == wire::Kind::get && !job->bytes.empty()) {
      const auto sent = send_piece(*job);
      if (!sent) {
        break;
      }
      moved += *sent;
    } else if (job->deliveries == 0 && answer(*job)) {
      link_.release(job->credits);
      Parcels<Job>::erase(*job);
      if (jobs_.empty()) {
        ahead_.reset();
      }
    } else {
      break;
    }
  }
  return false;
}

std::optional<std::size_t> Target::send_piece(Job& job) {
  const auto piece = load<wire::Piece>(job.bytes.data());
  const KeyTable::Reader keys(*session_.host().memory().keys, session_.host().index());
  const auto range = keys.open(piece.key, piece.offset, piece.size, Rights::read);
  const bool staged = range && range->region->place() && piece.size != 0;
  Result<Source> source =
      range ? Result<Source>(Source{range->bytes.subspan(job.offset)}) : range.error();
  if (staged) {
    source = stage(keys, {job.operation, range->region->place(), source->bytes});
  }
  if (source.try_again()) {
    session_.poll_again();
    return std::nullopt;
  }
  if (!source) {
    job.refusal = source.error().code();
    job.bytes = {};
    return 0;
  }
  source->key = piece.key;
  const wire::Data where{job.operation, piece.place_offset + job.offset, piece.place, {}};
  const auto sent = piece.size == 0
                        ? 0
                        : link_.send_data(wire::Kind::get_data, where, std::move(*source),
                                          link_.paths().placement_of(*range->region));
  if (sent && staged) {
    ahead_->consume(*sent);
  }
  if (sent) {
    job.began = true;
    job.offset += *sent;
    if (job.offset == piece.size) {
      job.bytes = job.bytes.subspan(sizeof piece);
      job.offset = 0;
    }
  }
  return sent;
}

std::size_t Target::read_pieces(Job& job) {
  std::array<pmd::Copy, pmd::max_copies> copies;
  std::size_t count = 0;
  std::size_t total = 0;
  const Path* const path = link_.paths().find(job.lane);
  if (path == nullptr || path->state == Path::State::closing) {
    job.bytes = {};
    job.resend = true;
    return 0;
  }
  pmd::Lane& lane = *path->lane;
  if (!lane.capabilities().reads_unregistered) {
    job.bytes = {};
    job.resend = true;
    session_.protocol_error("a put names memory that only a region can give");
    return 0;
  }
  const KeyTable::Reader keys(*session_.host().memory().keys, session_.host().index());
  for (Decoder decoder(std::exchange(job.bytes, {})); !decoder.rest().empty();) {
    const auto piece = decoder.get<wire::Piece>();
    const auto destination = keys.open(piece.key, piece.offset, piece.size, Rights::write);
    if (!destination) {
      job.refusal = destination.error().code();
      return 0;
    }
    if (piece.size == 0) {
      continue;
    }
    const pmd::RemoteMemory lent{piece.place_offset, piece.place,
                                 static_cast<unsigned>(Rights::read)};
    const auto source = lane.import(lent, piece.size);
    // Lent buffers are never mapped, and a mapping would be gone before the copy.
    if (!source || source->keep_alive || destination->region->place()) {
      job.resend = true;
      return 0;
    }
    copies[count++] = {destination->bytes.data(), 0, source->memory.address, source->memory.key,
                       piece.size};
    total += piece.size;
  }
  const auto state = count == 0 ? pmd::CopyState::done : lane.read({copies.data(), count}, 0);
  job.resend = state != pmd::CopyState::done;
  path->counters.rx_bytes.add(job.resend ? 0 : total);
  return total;
}

bool Target::answer(Job& job) {
  using Verdict = wire::Done::Verdict;
  const auto say = [&](Verdict verdict) {
    const wire::Done done{job.operation, verdict, static_cast<std::uint8_t>(job.began), 0,
                          job.refusal ? static_cast<std::uint32_t>(*job.refusal) : 0};
    return link_.send(wire::Kind::done, bytes_of(done));
  };
  if (job.kind == wire::Kind::look_up) {
    return send_grant(load<wire::LookUp>(job.bytes.data()));
  }
  if (job.refusal) {
    const bool said = say(Verdict::failed);
    link_.inbound().refused_requests.add(said ? 1 : 0);
    return said;
  }
  if ((job.resend || job.stale) && !say(job.resend ? Verdict::resend : Verdict::stale)) {
    return false;
  }
  job.resend = job.stale = false;
  return !job.last || say(Verdict::complete);
}

bool Target::send_grant(const wire::LookUp& question) {
  const KeyName& key = question.key;
  const KeyTable::Reader keys(*session_.host().memory().keys, session_.host().index());
  KeyEntry* const entry = keys.find(key);
  Path* const path = link_.paths().find(question.lane);
  const bool reachable = entry != nullptr && !entry->bytes.empty() &&
                         entry->rights != Rights::none && path != nullptr && path->gate &&
                         path->state != Path::State::closing;
  if (reachable && path->prepare(*entry->region).try_again()) {
    session_.poll_again();
    return false;
  }
  // Room first: an exposure may pass a descriptor, which the peer must then hear about.
  std::byte* const body = link_.begin(wire::Kind::grant, sizeof(wire::Grant) + sizeof(wire::Share));
  if (body == nullptr) {
    return false;
  }
  wire::Grant grant{
      .key_id = key.id, .size = 0, .memory = {}, .lane = static_cast<LaneId>(question.lane)};
  std::optional<wire::Share> shared;
  if (const auto handle = reachable ? path->handle_of(*entry->region) : std::nullopt) {
    lend(*path, *entry);
    entry->region->pins().note_lent();
    grant.size = entry->bytes.size();
    grant.memory =
        path->lane
            ->expose({entry->bytes, entry->rights, group_of(key.id), &*handle, entry->shared_file})
            .value_or(pmd::RemoteMemory{});
    if (const auto& device = entry->region->place().device; device && device->needs_flush) {
      note_nic_writes_to(device);
      grant.needs_flush = 1;
    }
  } else if (reachable && path->lane->capabilities().same_host &&
             allows(entry->rights, Rights::read)) {
    grant.size = entry->bytes.size();
    grant.memory.key = path->lane->stamp(group_of(key.id));
    shared = share(*path, *entry);
  }
  store(body, grant);
  if (shared) {
    store(body + sizeof grant, *shared);
  }
  link_.commit(wire::Kind::grant, sizeof grant + (shared ? sizeof *shared : 0));
  return true;
}

void Target::lend(Path& path, KeyEntry& entry) {
  if (!path.borrower) {
    path.borrower = std::make_shared<LaneBorrower>(*this, path);
  }
  entry.lend_to(path.borrower);
}

void Target::on_recalled() {
  if (recalling_) {
    confirm(*std::exchange(recalling_, {}));
  } else {
    session_.protocol_error("a recall was confirmed that was not made");
  }
}

void Target::on_all_fenced() {
  recall_groups_ = 0;
  confirm(std::exchange(to_recall_, {}));
  if (recalling_) {
    confirm(std::exchange(*recalling_, {}));  // Its answer is still to come.
  }
}

}  // namespace railyard
