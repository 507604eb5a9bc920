#include "session/path.hpp"

#include "session/session_core.hpp"

namespace railyard {

Path::Path(SessionCore& owner, LaneBinding&& binding)
    : session(owner),
      counters(*binding.counters),
      id(binding.id),
      order(binding.order),
      port(std::move(binding.port)),
      info(std::move(binding.info)),
      shared_counters(std::move(binding.counters)),
      grants(owner.host().settings().grants) {
  outlet = lane = &port.port->attach(std::move(binding.lane), *this);
  trailer_size = binding.checksums || !lane->capabilities().checked ? sizeof(wire::Trailer) : 0;
  keeps_frames = !durable();
  gate = lane->gate();
  if (const std::size_t packet_size = lane->capabilities().packet_size) {
    congestion = std::make_unique<Congestion>(packet_size);
  }
}

void Path::set_fault(const Fault& fault, PollLoop& loop) {
  faulty = fault == Fault{}
               ? nullptr
               : std::make_unique<FaultyLane>(*lane, fault, loop, id, counters.fault_drops);
  outlet = faulty ? faulty.get() : lane;
  keeps_frames = !outlet->capabilities().durable;
}

void Path::close(std::optional<Error> blame) {
  if (state != State::closing) {
    state = State::closing;
    failure = std::move(blame);
    lane->close();
  }
}

}  // namespace railyard
