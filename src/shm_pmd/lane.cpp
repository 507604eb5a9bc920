#include "shm_pmd/lane.hpp"

#include <array>

#include "base/errors.hpp"
#include "shm_pmd/port.hpp"

namespace railyard::shm {
namespace {

// More than a socket's default buffer holds.
constexpr int packets_per_drain = 512;

}  // namespace

Lane::Lane(LaneParts parts)
    : pmd::Lane({.frame_size = SharedRing::max_frame_size,
                 .ordered = true,
                 .lossless = true,
                 .durable = true,
                 .checked = true,
                 .reads = true,
                 .writes = true,
                 .same_host = this}),
      channel_(std::move(parts.channel)),
      gate_(std::make_shared<Gate>(std::move(parts.segment), parts.role, channel_)),
      writer_(gate_->ours().ring, parts.own_salt),
      reader_(gate_->theirs().ring, parts.peer_salt),
      sleeper_pays_(parts.sleeper_pays),
      copier_(*gate_, *channel_, std::move(parts.attachment)) {
  ready_ = ready_end_ = gate_->ours().ring.first_frame();
}

Lane::~Lane() { gate_->fence(); }

void Lane::start(Port& port, pmd::LaneUser& user) {
  port_ = &port;
  user_ = &user;
  port.activate(*this);
}

void Lane::close() { fail(Errc::closed); }

void Lane::fail(Error reason) {
  if (!failed()) {
    failure_ = std::move(reason);
    ready_end_ = ready_;
    gate_->fence();
    port_->activate(*this);
  }
}

void Lane::drain_socket() {
  port_->activate(*this);
  std::array<std::byte, sizeof(std::uint64_t)> buffer{};
  for (int count = 0; count < packets_per_drain && usable(); ++count) {
    Packet packet = receive_packet(socket(), buffer);
    if (packet.state == Packet::State::none) {
      return;
    }
    hung_up_ = packet.state == Packet::State::hung_up;
    if (packet.files[0]) {
      copier_.keep_file(std::move(packet));
    }
  }
  if (gate_->fenced()) {
    fail({Errc::closed, "the lane was fenced"});
  }
}

void Lane::on_hung_up() {
  reader_.audit();
  check_rings();
  if (!reader_.ready()) {
    fail({Errc::peer_lost, "the peer closed its end of the shared memory, or exited"});
  }
}

void Lane::on_full() {
  check_rings();
  // Room returns only if the reader is awake, and is noticed only if this lane is.
  flush();
  port_->activate(*this);
}

void Lane::check_rings() {
  if (reader_.corrupt() || writer_.corrupt()) {
    fail({Errc::protocol,
          "corrupt ring in shared memory; look for a stray write in either process"});
  }
}

void Lane::wake_peer() {
  if (!channel_->wake_peer()) {
    fail(system_error("wake the peer"));
  }
}

void Lane::park() {
  reader_.park();
  writer_.park();
}

bool Lane::has_work() {
  reader_.audit();
  check_rings();
  return reader_.ready() || writer_.can_resume() || !usable();
}

void Lane::unpark() {
  reader_.unpark();
  writer_.unpark();
}

}  // namespace railyard::shm
