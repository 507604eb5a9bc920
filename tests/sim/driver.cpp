#include "sim/driver.hpp"

#include <algorithm>

namespace railyard::sim {
namespace {

// A key on shared memory holds a group, its generation and, above this bit, a mapping's number.
constexpr unsigned mapping_shift = 40;

std::byte* remote_end_of(const pmd::Copy& copy) {
  return reinterpret_cast<std::byte*>(copy.remote);
}

struct KindNote {
  wire::Kind kind;
  std::string_view name;
  std::optional<Seen> counts_as{};
};

const KindNote& note_on(wire::Kind kind) {
  using enum wire::Kind;
  static constexpr auto notes = std::to_array<KindNote>({
      {ack, "ack"},
      {messages, "messages"},
      {probe, "probe"},
      {close, "close"},
      {fragment, "fragment", Seen::fragments},
      {offer, "offer"},
      {put, "put"},
      {put_from, "put_from"},
      {get, "get"},
      {look_up, "look_up"},
      {hello, "hello"},
      {welcome, "welcome"},
      {fence, "fence"},
      {fenced, "fenced", Seen::fences},
      {give_back, "give_back"},
      {pull, "pull"},
      {withdrawn, "withdrawn", Seen::withdrawals},
      {chunk, "chunk"},
      {get_data, "get_data"},
      {done, "done"},
      {grant, "grant"},
      {recall, "recall"},
      {recalled, "recalled", Seen::recalls},
      {nack, "nack", Seen::nacks},
      {draining, "draining"},
      {{}, "unknown"},
  });
  return *std::ranges::find(notes.begin(), notes.end() - 1, kind, &KindNote::kind);
}

class Registration final : public pmd::Registration {
 public:
  explicit Registration(Rail& rail) : rail_(rail), key_(rail.registered.size()) {
    rail.registered.push_back(true);
  }
  ~Registration() override { rail_.registered[key_] = false; }
  [[nodiscard]] pmd::MemoryHandle handle() const override { return {key_, key_}; }

 private:
  Rail& rail_;
  std::size_t key_;
};

}  // namespace

Result<std::unique_ptr<pmd::Registration>> Registrar::register_memory(MutableBytes /*memory*/,
                                                                      Rights /*rights*/) {
  return std::make_unique<Registration>(rail_);
}

std::byte* Lane::make_room(std::size_t size) {
  world_.require(size != 0 && size <= capabilities().frame_size,
                 "the driver contract: a claim of {} bytes", size);
  if (!end_->has_room()) {
    return nullptr;
  }
  ready_ = ready_end_ = nullptr;
  claimed_.size = size;
  claimed_.data = std::make_unique_for_overwrite<std::byte[]>(size);  // NOLINT(*-c-arrays)
  return claimed_.data.get();
}

void Lane::commit(std::size_t size, pmd::Flush flush) {
  world_.require(size <= claimed_.size, "the driver contract: more was committed than claimed");
  world_.count(Seen::ready_frames, ready_ != nullptr ? 1 : 0);
  claimed_.size = size;
  inspect(claimed_);
  end_->hold(std::exchange(claimed_, {}));
  if (flush == pmd::Flush::now) {
    end_->flush();
  }
  // Mostly it keeps room for a short frame ready, as drivers do.
  constexpr std::size_t ready_size = 128;
  ready_ = ready_end_ = nullptr;
  if (!closed_ && world_.random.chance(90) && make_room(ready_size) != nullptr) {
    ready_ = claimed_.data.get();
    ready_end_ = ready_ + ready_size;
  }
}

void Lane::commit_with_tail(std::size_t size, Bytes tail) {
  world_.require(!tail.empty() && tail.size() <= capabilities().tail_size,
                 "the driver contract: a tail of {} bytes", tail.size());
  world_.count(Seen::tails);
  claimed_.tail_size = tail.size();
  commit(size, pmd::Flush::later);
  while (!tail.empty()) {
    Packet piece{.type = Packet::Type::tail};
    piece.fill(
        tail.first(world_.random.chance(40) ? tail.size() : world_.random.between(1, tail.size())));
    tail = tail.subspan(piece.size);
    end_->hold(std::move(piece));
  }
  ready_ = ready_end_ = nullptr;  // The tail may have filled the lane.
  end_->flush();
}

void Lane::inspect(const Packet& frame) {
  const auto header = load<wire::Header>(frame.data.get());
  const bool tombstone = (header.flags & wire::flag::tombstone) != 0;
  world_.record((std::uint64_t{header.number} << 32U) + (frame.size << 8U) + end_->id);
  world_.count(Seen::tombstones, tombstone ? 1 : 0);
  if (const auto seen = note_on(header.kind).counts_as) {
    world_.count(*seen);
  }
  trace("sends", frame);
  // A drill delays frames past their choice of lane, and a tombstone may end a replay in fragments.
  if (wire::is_numbered(header.kind) && !state_->faulty && !tombstone) {
    check_selection();
  }
}

void Lane::trace(std::string_view verb, const Packet& frame) const {
  if (world_.tracing()) {
    const auto header = load<wire::Header>(frame.data.get());
    world_.trace(
        "{} lane {} {} {} #{}, {}+{} bytes (received {}, delivered {}, credits {}, flags {})",
        end_->nic.name, end_->id, verb, note_on(header.kind).name, header.number, frame.size,
        frame.tail_size, header.received, header.delivered, header.credits, header.flags);
  }
}

void Lane::check_selection() const {
  const PathCost cost = cost_of(state_->config.attributes, {});
  for (const auto& lane : port_->lanes_) {
    const LaneState* const other = lane->state_;
    if (other != nullptr && other != state_ && &other->stream == &state_->stream &&
        other->state == LaneState::State::working && !other->drain) {
      world_.require(cost <= cost_of(other->config.attributes, {}),
                     "selection: lane {} was used while the better lane {} worked", state_->id,
                     other->id);
    }
  }
}

std::size_t Lane::take_tail(std::size_t most, std::byte* into) {
  std::size_t taken = 0;
  while (taken < most && !end_->inbox.empty() && end_->inbox.front().type == Packet::Type::tail) {
    const Bytes rest = end_->inbox.front().bytes().subspan(taken_of_piece_);
    const std::size_t size = std::min(rest.size(), most - taken);
    if (into != nullptr) {
      copy_bytes(into + taken, rest.first(size));
    }
    taken += size;
    taken_of_piece_ += size;
    if (size == rest.size()) {
      taken_of_piece_ = 0;
      end_->consume();
    }
  }
  return taken;
}

std::size_t Lane::receive_tail(MutableBytes into) {
  const std::size_t size = closed_ ? 0 : take_tail(std::min(into.size(), tail_left_), into.data());
  tail_left_ -= size;
  world_.trace("{} lane {} reads {} bytes of a tail; {} are left", end_->nic.name, end_->id, size,
               tail_left_);
  return size;
}

void Lane::skip_tail() {
  world_.count(Seen::tails_skipped);
  tail_unwanted_ += std::exchange(tail_left_, 0);
}

std::optional<pmd::RemoteMemory> Lane::expose(const pmd::LocalMemory& memory) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory.bytes.data());
  if (capabilities().reads && end_->rail.is(NetType::shm)) {
    const std::uint64_t generation = end_->generations[memory.group];
    // Half of the keys pass for those of allocated regions, which the peer maps and can write.
    const bool mapped = capabilities().writes && memory.handle != nullptr && memory.group % 2 == 0;
    return {{address, generation * pmd::exposure_groups + memory.group,
             static_cast<std::uint64_t>(mapped ? Rights::read_write : Rights::read)}};
  }
  if (capabilities().reads && memory.handle != nullptr) {
    return {{address, memory.handle->remote, static_cast<std::uint64_t>(memory.rights)}};
  }
  return std::nullopt;
}

std::optional<pmd::Import> Lane::import(const pmd::RemoteMemory& memory, std::size_t /*size*/) {
  if (end_->rail.is(NetType::shm) && allows(static_cast<Rights>(memory.rights), Rights::write)) {
    pmd::Import mapped{memory, std::make_shared<bool>()};
    mappings_.push_back(mapped.keep_alive);
    mapped.memory.key |= mappings_.size() << mapping_shift;
    return mapped;
  }
  return memory.rights != 0 ? std::optional(pmd::Import{memory}) : std::nullopt;
}

pmd::MappedMemory Lane::mapping_of(const pmd::Import& import) const {
  const std::uint64_t exposed = import.memory.key % (std::uint64_t{1} << mapping_shift);
  return {import.keep_alive ? reinterpret_cast<std::byte*>(import.memory.address) : nullptr,
          &end_->peer->generations[exposed % pmd::exposure_groups], exposed / pmd::exposure_groups};
}

pmd::CopyState Lane::read(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return end_->rail.is(NetType::shm) ? read_at_once(copies)
                                     : post(Packet::Type::read, copies, cookie);
}

pmd::CopyState Lane::write(std::span<const pmd::Copy> copies, std::uint64_t cookie) {
  return end_->rail.is(NetType::shm) ? write_at_once(copies)
                                     : post(Packet::Type::write, copies, cookie);
}

bool Lane::are_exposed(std::span<const pmd::Copy> copies) const {
  const End& owner = *end_->peer;
  bool exposed = !owner.fenced;
  for (const pmd::Copy& copy : copies) {
    const std::uint64_t mapping = copy.remote_key >> mapping_shift;
    world_.require(mapping == 0 || !mappings_[mapping - 1].expired(),
                   "the driver contract: a copy uses memory that has been unmapped");
    exposed = exposed && stands(copy.remote_key - (mapping << mapping_shift));
  }
  return exposed;
}

/// As the real driver does it: check, copy, check again, and wipe if the owner did not wait.
pmd::CopyState Lane::read_at_once(std::span<const pmd::Copy> copies) {
  End& owner = *end_->peer;
  const bool exposed = are_exposed(copies);
  world_.count(exposed ? Seen::lent_reads : Seen::reads_refused);
  world_.trace("{} lane {} reads {} ranges{}", end_->nic.name, end_->id, copies.size(),
               exposed ? "" : ", and is refused");
  if (!exposed) {
    return pmd::CopyState::refused;
  }
  if (copies.front().remote_key % pmd::exposure_groups == lent_buffers_group) {
    owner.peers_read = End::Read::under_way;
    end_->flush();  // A ring shows each frame at once, with all that it acknowledges.
    end_->nic.in_mid_read(remote_end_of(copies.front()));
  }
  const bool late = std::exchange(owner.peers_read, End::Read::none) == End::Read::disowned;
  world_.count(Seen::wipes, late ? 1 : 0);
  for (const pmd::Copy& copy : copies) {
    if (late) {
      std::memset(copy.local, 0, copy.size);
    } else {
      copy_bytes(copy.local, {remote_end_of(copy), copy.size});
    }
  }
  return are_exposed(copies) ? pmd::CopyState::done : pmd::CopyState::refused;
}

pmd::CopyState Lane::write_at_once(std::span<const pmd::Copy> copies) {
  if (!are_exposed(copies)) {
    return pmd::CopyState::refused;
  }
  world_.count(Seen::mapped_copies);
  world_.trace("{} lane {} writes {} mapped ranges", end_->nic.name, end_->id, copies.size());
  for (const pmd::Copy& copy : copies) {
    copy_bytes(remote_end_of(copy), {copy.local, copy.size});
  }
  return pmd::CopyState::done;
}

pmd::CopyState Lane::post(Packet::Type type, std::span<const pmd::Copy> copies,
                          std::uint64_t cookie) {
  world_.require(end_->rail.is(NetType::o2ib) && !copies.empty(),
                 "the driver contract: a copy that the lane cannot make");
  if (!end_->has_room()) {
    return pmd::CopyState::busy;
  }
  check_selection();
  world_.count(Seen::posted_copies);
  world_.record(copies.size() + end_->id);
  world_.trace("{} lane {} posts a {} of {} ranges", end_->nic.name, end_->id,
               type == Packet::Type::read ? "read" : "write", copies.size());
  for (const pmd::Copy& copy : copies) {
    const bool last = &copy == &copies.back();
    end_->hold({.type = type,
                .size = copy.size,
                .copy = copy,
                .cookie = last ? std::optional(cookie) : std::nullopt});
  }
  end_->flush();
  return pmd::CopyState::posted;
}

void Lane::close() {
  ready_ = ready_end_ = nullptr;
  closed_ = true;
  end_->stop(Errc::closed);
}

std::size_t Lane::serve(std::size_t most) {
  std::size_t work = std::exchange(end_->room_returned, false) ? 1 : 0;
  for (; work < most && !closed_ && !end_->inbox.empty(); ++work) {
    take_packet();
  }
  if (end_->stopped && (closed_ || end_->inbox.empty())) {
    world_.trace("{} lane {} has closed", end_->nic.name, end_->id);
    std::exchange(state_, nullptr)->on_closed(closed_ ? Errc::closed : *end_->reason);
    ++work;
  }
  return work;
}

void Lane::take_packet() {
  Packet& first = end_->inbox.front();
  if (first.type == Packet::Type::tail && tail_unwanted_ != 0) {
    tail_unwanted_ -= take_tail(tail_unwanted_, nullptr);
    return;
  }
  if (first.type == Packet::Type::tail) {
    state_->on_tail();
    return;
  }
  const Packet packet{first.type,      first.size, std::move(first.data),
                      first.tail_size, {},         first.cookie};
  end_->consume();
  if (packet.type == Packet::Type::copied) {
    world_.trace("{} lane {}: a batch of copies is complete", end_->nic.name, end_->id);
    state_->on_copied(*packet.cookie);
  } else if (packet.type == Packet::Type::hang_up) {
    end_->stop({Errc::peer_lost, "the peer closed the lane"});
  } else {
    trace("hears", packet);
    tail_left_ = packet.tail_size;
    packet.tail_size != 0 ? state_->on_frame_with_tail(packet.bytes(), packet.tail_size)
                          : state_->on_frame(packet.bytes());
  }
}

pmd::Lane& Port::attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) {
  Lane& attached = *lanes_.emplace_back(static_cast<Lane*>(lane.release()));
  attached.port_ = this;
  attached.state_ = static_cast<LaneState*>(&user);
  return attached;
}

std::size_t Port::poll(Deadline /*now*/) {
  std::size_t work = 0;
  const std::size_t first = lanes_.size() > 1 ? world_.random.below(lanes_.size()) : 0;
  for (std::size_t turn = first; turn < first + lanes_.size(); ++turn) {
    work += lanes_[turn < lanes_.size() ? turn : turn - lanes_.size()]->serve(burst_);
  }
  if (work != 0) {
    std::erase_if(lanes_, [](const auto& lane) { return lane->state_ == nullptr; });
  }
  return work;
}

LaneState* Port::find(LaneId id) const {
  const auto found = std::ranges::find(lanes_, id, [](const auto& lane) { return lane->end_->id; });
  return found == lanes_.end() ? nullptr : (*found)->state_;
}

void Port::trace_lanes() const {
  constexpr std::array states = {"unheard", "unproven", "working", "suspect", "closing"};
  for (const auto& lane : lanes_) {
    const LaneState& state = *lane->state_;
    world_.trace("{} lane {} is {}{}, with {} bytes on their way{}", lane->end_->nic.name, state.id,
                 states.at(static_cast<std::size_t>(state.state)), state.drain ? ", draining" : "",
                 state.stats.in_flight(), state.stats.probing() ? " and a probe" : "");
  }
}

}  // namespace railyard::sim
