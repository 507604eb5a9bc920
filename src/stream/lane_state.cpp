#include "stream/lane_state.hpp"

#include "stream/stream.hpp"

namespace railyard {

LaneState::LaneState(Stream& owner, LaneBinding&& binding)
    : stream(owner),
      counters(*binding.counters),
      id(binding.id),
      place(binding.place),
      port(std::move(binding.port)),
      info(std::make_shared<SessionInfo>(std::move(binding.info))),
      shared_counters(std::move(binding.counters)) {
  outlet = driver = &port.port->attach(std::move(binding.lane), *this);
  trailer_size = binding.checksums || !driver->capabilities().checked ? sizeof(wire::Trailer) : 0;
  keeps_frames = !durable();
  gate = driver->gate();
  if (tails() != nullptr) {
    tails()->deliver_tails_to(*this);
  }
  if (const std::size_t packet_size = driver->capabilities().packet_size) {
    congestion = std::make_unique<Congestion>(packet_size);
  }
}

void LaneState::set_fault(const Fault& fault, PollLoop& loop) {
  faulty = fault == Fault{}
               ? nullptr
               : std::make_unique<FaultyLane>(*driver, fault, loop, id, counters.fault_drops);
  outlet = faulty ? faulty.get() : driver;
  keeps_frames = !outlet->capabilities().durable;
}

void LaneState::close(std::optional<Error> blame) {
  if (state != State::closing) {
    state = State::closing;
    failure = std::move(blame);
    driver->close();
  }
}

[[gnu::flatten]] void LaneState::on_frame(Bytes frame) { stream.on_frame(*this, frame, 0); }
void LaneState::on_frame_with_tail(Bytes frame, std::size_t tail_size) {
  stream.on_frame(*this, frame, tail_size);
}
void LaneState::on_tail() { stream.on_tail(*this); }
void LaneState::on_copied(std::uint64_t cookie) { stream.listener().on_copied(*this, cookie); }
void LaneState::on_closed(const Error& reason) { stream.listener().on_lane_closed(*this, reason); }

}  // namespace railyard
