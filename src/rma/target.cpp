#include "rma/target.hpp"

#include <array>

namespace railyard {
namespace {

/// The bytes that these pieces ask for; nothing if they are malformed or ask too much.
std::optional<std::size_t> requested_bytes(Bytes pieces) {
  if (pieces.size() % sizeof(wire::Piece) != 0 ||
      pieces.size() > pmd::max_copies * sizeof(wire::Piece)) {
    return std::nullopt;
  }
  std::size_t total = 0;
  for (Decoder decoder(pieces); !decoder.rest().empty();) {
    const std::uint64_t size = decoder.get<wire::Piece>().size;
    if (size > Stream::slice_size - total) {
      return std::nullopt;
    }
    total += size;
  }
  return total;
}

}  // namespace

Target::Job* Target::add(wire::Kind kind, Bytes bytes, unsigned credits) {
  Job* const job = jobs_.add(*stream_.worker().blocks(), bytes);
  if (job == nullptr) {
    stream_.listener().abort(Errc::no_memory);
    return nullptr;
  }
  job->kind = kind;
  job->credits = credits;
  return job;
}

void Target::on_request(const Arrival& arrival) {
  Job* const job = add(arrival.kind, arrival.body, arrival.credits);
  if (job == nullptr) {
    return;
  }
  // The request is decoded from our copy, which the peer cannot change.
  Decoder decoder(job->bytes);
  if (job->kind == wire::Kind::look_up) {
    if (job->bytes.size() != sizeof(wire::LookUp)) {
      stream_.listener().protocol_error("a key look-up is malformed");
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
    job->refusal = exports_.flush_devices();
  }
  const auto total = requested_bytes(job->bytes);
  if (!decoder.ok() || !total || !stream_.charge(wire::surcharge(*total))) {
    stream_.listener().protocol_error("a put or get is malformed, or broke the credit limit");
    return;
  }
  job->credits += wire::surcharge(*total);
}

MutableBytes Target::place(DataFrame& frame, const KeyTable::Reader& keys) {
  const auto range = keys.open(frame.where.key, frame.where.offset + frame.moved,
                               frame.size - frame.moved, Rights::write);
  if (!range) {
    frame.refusal = range.error().code();
  }
  return range ? writes_.place(frame, *range) : MutableBytes();
}

void Target::on_put(const DataFrame& frame) {
  const bool last = (frame.flags & wire::flag::last) != 0;
  if (!last && !frame.refusal && !frame.bounce) {
    stream_.release(frame.credits);
  } else if (Job* const job = add(wire::Kind::put, {}, frame.credits)) {
    job->operation = frame.where.id;
    job->last = last;
    job->refusal = frame.refusal;
    job->began = frame.moved != 0;
    if (DeviceWrite* const write =
            frame.bounce && !frame.refusal
                ? add_write(*job, frame.where.key, frame.where.offset, frame.size)
                : nullptr) {
      write->bounce = frame.bounce;
    }
  }
}

bool Target::pump() {
  std::size_t moved = 0;
  while (Job* const job = jobs_.front()) {
    if (moved >= Stream::quantum || !stream_.may_send()) {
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
    } else if (job->device_writes == 0 && answer(*job)) {
      stream_.release(job->credits);
      FrameList<Job>::erase(*job);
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
  const KeyTable::Reader keys = stream_.worker().read_keys();
  const auto range =
      keys.open(piece.key, piece.offset + job.offset, piece.size - job.offset, Rights::read);
  const bool staged = range && range->region->place() && piece.size != 0;
  Result<Source> source = range ? Result<Source>(Source{range->bytes}) : range.error();
  if (staged) {
    source = stage(keys, {job.operation, range->region->place(), source->bytes});
  }
  if (source.try_again()) {
    stream_.poll_again();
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
                        : stream_.send_data(wire::Kind::get_data, where, std::move(*source),
                                            stream_.lanes().placement_of(*range->region));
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
  const LaneState* const lane = stream_.lanes().find(job.lane);
  if (lane == nullptr || lane->state == LaneState::State::closing) {
    job.bytes = {};
    job.resend = true;
    return 0;
  }
  pmd::Lane& driver = *lane->driver;
  if (!lane->same_host()) {
    job.bytes = {};
    job.resend = true;
    stream_.listener().protocol_error("a put names memory that only a region can give");
    return 0;
  }
  const KeyTable::Reader keys = stream_.worker().read_keys();
  const auto read_gathered = [&] {
    const std::span taken(copies.data(), std::exchange(count, 0));
    job.resend = !taken.empty() && driver.read(taken, 0) != pmd::CopyState::done;
    job.began = job.began || !taken.empty();
    return !job.resend;
  };
  for (Decoder decoder(std::exchange(job.bytes, {})); !decoder.rest().empty();) {
    const auto piece = decoder.get<wire::Piece>();
    auto destination = keys.open(piece.key, piece.offset, piece.size, Rights::write);
    if (!destination) {
      job.refusal = destination.error().code();
      return 0;
    }
    if (piece.size == 0) {
      continue;
    }
    const pmd::RemoteMemory lent{piece.place_offset, piece.place,
                                 static_cast<unsigned>(Rights::read)};
    const auto source = driver.import(lent, piece.size);
    // Lent buffers are never mapped, and a mapping would be gone before the copy.
    if (!source || source->keep_alive || destination->region->place()) {
      job.resend = true;
      return 0;
    }
    // A piece may cover several pages of a lease, which may be revoked between two of them.
    for (std::size_t done = 0; done < piece.size;) {
      if (!destination) {
        job.refusal = destination.error().code();
        return total;
      }
      if (count == copies.size() && !read_gathered()) {
        return total;
      }
      const MutableBytes to = destination->bytes;
      copies[count++] = {to.data(), 0, source->memory.address + done, source->memory.key,
                         to.size()};
      done += to.size();
      destination = keys.open(piece.key, piece.offset + done, piece.size - done, Rights::write);
    }
    total += piece.size;
  }
  lane->counters.rx_bytes.add(read_gathered() ? total : 0);
  return total;
}

bool Target::answer(Job& job) {
  using Verdict = wire::Done::Verdict;
  const auto say = [&](Verdict verdict) {
    const wire::Done done{job.operation, verdict, static_cast<std::uint8_t>(job.began), 0,
                          job.refusal ? static_cast<std::uint32_t>(*job.refusal) : 0};
    return stream_.send(wire::Kind::done, bytes_of(done));
  };
  if (job.kind == wire::Kind::look_up) {
    return exports_.send_grant(load<wire::LookUp>(job.bytes.data()));
  }
  if (job.refusal) {
    const bool said = say(Verdict::failed);
    stream_.inbound().refused_requests.add(said ? 1 : 0);
    return said;
  }
  if ((job.resend || job.stale) && !say(job.resend ? Verdict::resend : Verdict::stale)) {
    return false;
  }
  job.resend = job.stale = false;
  return !job.last || say(Verdict::complete);
}

/// Reads ahead across requests, since each is too short to keep both device and lane busy.
Result<Source> Target::stage(const KeyTable::Reader& keys, const ReadAhead::Run& first) {
  if (!ahead_) {
    ahead_ = std::make_unique<ReadAhead>();
  }
  return ahead_->front(first, [&](const auto& visit) {
    std::size_t done = jobs_.front()->offset;
    for (const Job* job = jobs_.front(); job != nullptr && job->kind == wire::Kind::get;
         job = jobs_.next(*job)) {
      for (Decoder pieces(job->bytes); !pieces.rest().empty(); done = 0) {
        for (const auto piece = pieces.get<wire::Piece>(); done < piece.size;) {
          const auto source =
              keys.open(piece.key, piece.offset + done, piece.size - done, Rights::read);
          if (!source || !source->region->place() ||
              !visit({job->operation, source->region->place(), source->bytes})) {
            return;
          }
          done += source->bytes.size();
        }
      }
    }
  });
}

void Target::on_shared_put(Job& job, Decoder body) {
  const auto share = body.get<wire::Share>();
  LaneState* const lane = stream_.lanes().find(job.lane);
  job.bytes = {};
  if (!body.ok() || body.rest().size() % sizeof(wire::Piece) != 0 ||
      body.rest().size() > pmd::max_copies * sizeof(wire::Piece)) {
    stream_.listener().protocol_error("a put from device memory is malformed");
    return;
  }
  if (lane == nullptr || !lane->driver->capabilities().same_host) {
    job.resend = true;
    return;
  }
  // The range is entered now, so that a recall which follows this frame finds it.
  const std::shared_ptr<SharedRange> source = grants_.of(*lane).shared(share);
  while (!body.rest().empty()) {
    const auto piece = body.get<wire::Piece>();
    if (piece.size > DeviceWrites::longest_shared ||
        !within(piece.place_offset, piece.size, source->size())) {
      stream_.listener().protocol_error("a put from device memory is malformed");
      return;
    }
    if (DeviceWrite* const write =
            piece.size != 0 ? add_write(job, piece.key, piece.offset, piece.size) : nullptr) {
      write->shared = source;
      write->source_offset = piece.place_offset;
      write->lane = lane->id;
      write->stamp = piece.place;
      lane->counters.rx_bytes.add(piece.size);
    }
  }
}

DeviceWrite* Target::add_write(Job& job, const KeyName& key, std::uint64_t offset,
                               std::size_t size) {
  DeviceWrite* const write = writes_.add(size);
  if (write != nullptr) {
    write->job = &job;
    write->operation = job.operation;
    write->key = key;
    write->offset = offset;
    ++job.device_writes;
    job.began = true;
  }
  return write;
}

void Target::on_written(const DeviceWrite& write) {
  Job& job = *write.job;
  --job.device_writes;
  job.resend = job.resend || write.unreachable;
  job.stale = job.stale || write.stale;
  if (write.error && !job.refusal) {
    job.refusal = write.error->code();
  }
}

}  // namespace railyard
