#include "sim/fabric.hpp"

#include <algorithm>

#include "base/units.hpp"
#include "pmd/rail.hpp"

namespace railyard::sim {
namespace {

constexpr std::size_t small_packet = 1400;
constexpr std::size_t packet_overhead = 64;
constexpr unsigned rc_retries = 7;
constexpr unsigned slowdown = 30;
constexpr Duration latest_write = 500ms;

std::size_t weight_of(const Packet& packet) { return packet.size + packet_overhead; }

unsigned draw_loss_percent(Random& random, NetType type) {
  if (type == NetType::dpdk) {
    return random.one_of({0U, 1U, 10U});
  }
  return type == NetType::efa ? random.one_of({0U, 0U, 2U}) : 0;
}

/// A frame that travels in pieces is lost with any of them.
bool draw_loss(Random& random, const Rail& rail, std::size_t size) {
  const std::size_t piece = rail.capabilities.packet_size;
  bool lost = false;
  for (std::size_t left = piece == 0 ? 1 : (size + piece - 1) / piece; left > 0; --left) {
    lost = random.chance(rail.noisy != 0 ? 20 : rail.loss_percent) || lost;
  }
  return lost;
}

Duration latency_of(const Rail& from, const Rail& to) {
  return (from.latency + to.latency) * (from.slow + to.slow != 0 ? slowdown : 1);
}

pmd::Capabilities draw_capabilities(Random& random, NetType type) {
  pmd::Capabilities lane{
      .frame_size = pmd::standard_frame_size, .ordered = true, .lossless = true, .checked = true};
  if (type == NetType::shm) {
    lane.frame_size = 64 * kib;
    lane.durable = true;
    lane.reads = random.chance(80);
    lane.writes = lane.reads && random.chance(80);
  } else if (type == NetType::o2ib) {
    lane.reads = true;
    lane.writes = random.chance(90);
  } else if (type == NetType::efa) {
    lane.ordered = lane.lossless = false;
    lane.checked = random.chance(50);
  } else if (type == NetType::dpdk) {
    lane.ordered = lane.lossless = false;
    lane.packet_size = random.one_of({1238U, 1458U, 1458U, 8958U});
    lane.frame_size = std::max(lane.frame_size, lane.packet_size);
  } else {
    lane.frame_size = 64 * kib;
    lane.backs_off = true;
    lane.tail_size = random.one_of({32 * kib, 256 * kib, mib});
  }
  return lane;
}

}  // namespace

Rail Rail::draw(Random& random, NetType type, std::uint16_t id) {
  using enum NetType;
  return {.id = id,
          .net = {type, id},
          .capabilities = draw_capabilities(random, type),
          .latency = type == shm ? 100ns : random.scale(1us, 500us),
          .retry_time = type == tcp ? random.one_of({5ms, 200ms}) : random.one_of({1ms, 8ms, 67ms}),
          .longest_fence = type == o2ib ? random.scale(10us, 20ms) : Duration{},
          .bytes_per_microsecond = random.scale(30, 20'000),
          .room = random.one_of({kib, 32 * kib, 256 * kib, 4 * mib}),
          .loss_percent = draw_loss_percent(random, type),
          .switch_queue = random.one_of({16 * kib, 128 * kib, mib}),
          .lanes = random.one_of({1U, 1U, 1U, 1U, 2U, 3U})};
}

bool passes(const Rail& from, const Rail& to, std::size_t size) {
  return from.is(NetType::shm) || (from.mute + from.down + to.deaf + to.down == 0 &&
                                   (size <= small_packet || from.narrow + to.narrow == 0));
}

void Packet::fill(Bytes from) {
  size = from.size();
  data = std::make_unique_for_overwrite<std::byte[]>(size);  // NOLINT(*-c-arrays)
  copy_bytes(data.get(), from);
}

void End::await_read() { peers_read = peers_read == Read::under_way ? Read::awaited : peers_read; }

bool End::withdraw(pmd::GroupMask groups) {
  if ((groups >> pmd::lent_buffers_group & 1U) != 0) {
    await_read();
  }
  for (; groups != 0; groups &= groups - 1) {
    ++generations[static_cast<unsigned>(std::countr_zero(groups))];
  }
  return rail.is(NetType::shm);
}

void End::fence() {
  world_.count(Seen::forced_revocations);
  stop(Errc::closed);
  cut_off();
}

bool End::is_full() const {
  const bool waits_for_reader = (rail.is(NetType::shm) || rail.is(NetType::tcp)) && !peer->fenced;
  return bytes_out_ + (waits_for_reader ? peer->bytes_in_ : 0) >= rail.room;
}

bool End::has_room() {
  if (!reason && is_full()) {
    world_.count(Seen::full_lanes);
    flush();
    starved_ = true;
    return false;
  }
  return !reason;
}

void End::offer_room() {
  if (starved_ && !is_full()) {
    starved_ = false;
    room_returned = nic.has_work = true;
  }
}

void End::hold(Packet packet) {
  bytes_out_ += weight_of(packet);
  held_.push_back(std::move(packet));
}

void End::flush() {
  while (!held_.empty() && !reason) {
    Packet& packet = held_.front();
    rail.busy_until = std::max(rail.busy_until, world_.now()) + rail.time_for(weight_of(packet));
    packet.due = rail.busy_until + latency_of(rail, peer->rail);
    if (rail.has_datagrams()) {
      launch_datagram();
    } else {
      flying_.splice(flying_.end(), held_, held_.begin());
    }
  }
  plan();
}

void End::launch_datagram() {
  Random& random = world_.random;
  const bool noisy = rail.noisy != 0;
  Packet& packet = held_.front();
  if (noisy && random.chance(10)) {
    Packet twin;
    twin.fill(packet.bytes());
    hold(std::move(twin));
  }
  if (noisy && !rail.capabilities.checked && random.chance(2)) {
    world_.count(Seen::frames_corrupted);
    ++peer->nic.corrupt_frames;
    packet.data[random.below(packet.size)] ^= std::byte{1} << random.below(8);
  }
  packet.due += noisy && random.chance(10) ? random.scale(10us, 50ms) : random.up_to(rail.latency);
  fly(held_);
}

/// Moves the first of `from` to its place by time.
void End::fly(std::list<Packet>& from) {
  auto place = flying_.end();
  while (place != flying_.begin() && std::prev(place)->due > from.front().due) {
    --place;
  }
  flying_.splice(place, from, from.begin());
}

void End::enter_switch() {
  Packet& packet = flying_.front();
  Rail& to = peer->rail;
  const Deadline leaves =
      std::max(to.switch_busy_until, world_.now()) + to.time_for(weight_of(packet));
  if (leaves > world_.now() + to.time_for(to.switch_queue)) {
    world_.count(Seen::switch_drops);
    world_.trace("{} lane {}: the switch drops {} bytes", nic.name, id, packet.size);
    release(flying_);
    return;
  }
  packet.switched = true;
  packet.due = to.switch_busy_until = leaves;
  fly(flying_);
}

void End::consume() {
  bytes_in_ -= weight_of(inbox.front());
  inbox.pop_front();
  peer->offer_room();
}

void End::release(std::list<Packet>& list) {
  bytes_out_ -= weight_of(list.front());
  list.pop_front();
}

void End::advance() {
  const Deadline now = world_.now();
  while (due_of(unacknowledged_) <= now) {
    acknowledge();
  }
  while (due_of(flying_) <= now) {
    arrive();
  }
  if (stops_at_ <= now) {
    cut_off();
    stops_at_ = no_deadline;
    stopped = nic.has_work = true;
  }
  offer_room();
  plan();
}

Deadline End::due_of(const std::list<Packet>& list) const {
  return list.empty() ? no_deadline
                      : std::max({list.front().due, rail.paused_until, peer->rail.paused_until});
}

void End::plan() { due_ = std::min({stops_at_, due_of(flying_), due_of(unacknowledged_)}); }

void End::arrive() {
  Packet& packet = flying_.front();
  if (rail.is(NetType::dpdk) && packet.type == Packet::Type::frame && !packet.switched) {
    enter_switch();
    return;
  }
  const bool is_copy = packet.type == Packet::Type::write || packet.type == Packet::Type::read;
  const bool reliable = rail.is(NetType::o2ib) || rail.is(NetType::tcp);
  // What an RC end leaves behind is somewhere past the fault.
  const bool is_late = fenced && rail.is(NetType::o2ib) && packet.type != Packet::Type::hang_up;
  const bool through =
      is_late || passes(rail, peer->rail, packet.type == Packet::Type::read ? 0 : packet.size);
  const bool lost = rail.has_datagrams() && draw_loss(world_.random, rail, packet.size);
  if (is_late && packet.type == Packet::Type::write) {
    world_.count(peer->fenced ? Seen::late_writes_fenced : Seen::late_writes);
  }

  const bool resets = rail.is(NetType::tcp) || rail.has_datagrams();
  if (resets && through && !lost && peer->fenced && !reason && passes(peer->rail, rail)) {
    stop({Errc::peer_lost, "the connection was reset"});
    return;
  }
  if (!through || lost || peer->fenced) {
    if (!reliable) {
      world_.count(Seen::frames_lost);
      world_.trace("{} lane {}: a packet of {} bytes is lost", nic.name, id, packet.size);
      release(flying_);
    } else if (fenced) {
      flying_.clear();
    } else {
      retry(packet);
    }
    return;
  }
  if (is_copy && !touch_memory(packet)) {
    flying_.clear();
    return;
  }
  if (!is_copy) {
    peer->bytes_in_ += weight_of(packet);
    peer->inbox.push_back({packet.type, packet.size, std::move(packet.data), packet.tail_size});
    peer->nic.has_work = true;
  }
  if (reliable && !fenced) {
    packet.due = world_.now() + latency_of(rail, peer->rail);
    packet.retries = 0;
    unacknowledged_.splice(unacknowledged_.end(), flying_, flying_.begin());
  } else {
    release(flying_);
  }
}

/// A NIC fails a copy whose local region has been deregistered. The copy is the first of `from`.
bool End::has_local_memory(const std::list<Packet>& from) {
  if (rail.registered[from.front().copy.local_key]) {
    return true;
  }
  if (!reason) {
    for (const auto* const list : {&from, &std::as_const(flying_), &std::as_const(held_)}) {
      const auto last =
          std::ranges::find_if(*list, [](const Packet& one) { return one.cookie.has_value(); });
      batch_at_fault = batch_at_fault || last == list->end() ? batch_at_fault : last->cookie;
    }
  }
  stop({Errc::mapping_failed, "the NIC could not reach local memory"});
  return false;
}

/// A write reads its source at the last moment, so that a buffer which was handed back shows.
bool End::touch_memory(Packet& packet) {
  const pmd::Copy& copy = packet.copy;
  if (!peer->rail.registered[copy.remote_key]) {
    stop({Errc::bad_key, "the peer's NIC refused a copy"});
    peer->stop({Errc::bad_key, "the peer used a key after deregistration"});
    return false;
  }
  if (packet.type == Packet::Type::write && !packet.data && !has_local_memory(flying_)) {
    return false;
  }
  auto* const remote = reinterpret_cast<std::byte*>(copy.remote);
  if (packet.type == Packet::Type::write) {
    world_.trace("{} lane {}: a write of {} bytes lands{}", nic.name, id, copy.size,
                 fenced ? " late" : "");
    copy_bytes(remote, packet.data ? packet.bytes() : Bytes(copy.local, copy.size));
  } else {
    packet.fill({remote, copy.size});
  }
  return true;
}

void End::acknowledge() {
  Packet& packet = unacknowledged_.front();
  const bool is_read = packet.type == Packet::Type::read;
  if (!passes(peer->rail, rail, is_read ? packet.size : 0)) {
    retry(packet);
    return;
  }
  if (is_read && !has_local_memory(unacknowledged_)) {
    unacknowledged_.clear();
    flying_.clear();
    return;
  }
  if (is_read) {
    copy_bytes(packet.copy.local, packet.bytes());
  }
  if (packet.cookie) {
    bytes_in_ += weight_of(inbox.emplace_back(Packet{.type = Packet::Type::copied}));
    inbox.back().cookie = packet.cookie;
    nic.has_work = true;
  }
  release(unacknowledged_);
}

void End::retry(Packet& packet) {
  const unsigned doublings = rail.is(NetType::tcp) ? std::min(packet.retries, 4U) : 0;
  packet.due = world_.now() + rail.retry_time * (1U << doublings);
  if (++packet.retries > rc_retries && rail.is(NetType::o2ib)) {
    stop({Errc::unreachable, "the retries ran out"});
  }
}

bool End::retries_in_vain() const {
  const auto stuck = [](const auto& list) { return !list.empty() && list.front().retries >= 2; };
  return rail.is(NetType::tcp) && (stuck(flying_) || stuck(unacknowledged_));
}

void End::stop(const Error& why) {
  if (reason) {
    return;
  }
  world_.trace("{} lane {} stops: {}", nic.name, id, why.detail());
  reason = why;
  stops_at_ = world_.now() + world_.random.up_to(rail.longest_fence);
  if (rail.longest_fence == Duration{}) {
    cut_off();
  } else if (peer->fenced && world_.random.chance(50)) {
    peer->land_writes_at(stops_at_ - 1ns);
  }
  plan();
}

/// The worst time for a late write is the last.
void End::land_writes_at(Deadline time) {
  for (Packet& packet : flying_) {
    packet.due = packet.type == Packet::Type::write ? time : packet.due;
  }
  plan();
}

/// Some of what is on its way goes on, and word of the end may follow it.
void End::cut_off() {
  if (std::exchange(fenced, true)) {
    return;
  }
  Random& random = world_.random;
  withdraw(~pmd::GroupMask{0});
  unacknowledged_.clear();
  peer->offer_room();
  if (!rail.is(NetType::shm) && random.chance(50)) {
    flying_.resize(random.between(0, flying_.size()));
  }
  const auto has_no_source = [this](const Packet& packet) {
    return packet.type == Packet::Type::write && !rail.registered[packet.copy.local_key];
  };
  flying_.erase(std::ranges::find_if(flying_, has_no_source), flying_.end());
  for (Packet& packet : flying_) {
    if (packet.type == Packet::Type::write) {
      packet.fill({packet.copy.local, packet.size});
    }
  }
  land_writes_at(world_.now() + random.scale(100us, latest_write));
  if (rail.is(NetType::shm) || random.chance(75)) {
    flying_.push_back(
        {.type = Packet::Type::hang_up, .due = world_.now() + latency_of(rail, peer->rail)});
  }
  plan();
}

void Fabric::connect(const std::shared_ptr<End>& one, const std::shared_ptr<End>& other) {
  one->peer = other.get();
  other->peer = one.get();
  ends_.insert(ends_.end(), {one, other});
  live_.insert(live_.end(), {one.get(), other.get()});
}

End* Fabric::next() const {
  const auto first = std::ranges::min_element(live_, {}, &End::due);
  return first == live_.end() || (*first)->due() == no_deadline ? nullptr : *first;
}

void Fabric::advance(End& end) {
  end.advance();
  if (end.is_over()) {
    std::erase(live_, &end);
  }
}

}  // namespace railyard::sim
