#include "efa/srd.hpp"

namespace vnic::efa {

Srd::Srd(Machine& machine)
    : engine_(machine.engine), fabric_(machine.fabric), wire_(fabric_, "efa", *this) {}

bool Srd::step() {
  const std::uint64_t before = last_work_;
  for (const auto& [number, qp] : qps_) {
    while (qp->state == IBV_QPS_RTS) {
      const auto wqe = qp->take_send();
      if (!wqe) {
        break;
      }
      begin(*qp, *wqe);
    }
    if (qp->state == IBV_QPS_ERR) {
      qp->flush_posted();
    }
  }
  return wire_.poll() || last_work_ != before;
}

void Srd::attach(Qp& qp) {
  qps_[{qp.place, qp.number()}] = &qp;
  qp.device.qp_owners.at(qp.number()) = fabric_.process();
}

void Srd::detach(const Qp& qp) {
  cancel(qp);
  qp.device.qp_owners[qp.number()] = 0;
  qps_.erase({qp.place, qp.number()});
}

void Srd::attach(Route& route) { routes_[{route.from, route.number()}] = &route; }

void Srd::detach(const Route& route) {
  for_each_work([&](Work& work) {
    if (work.route == &route) {
      finish(work, Status::flushed);
    }
  });
  routes_.erase({route.from, route.number()});
}

void Srd::cancel(const Qp& qp) {
  std::erase_if(works_, [&](const auto& entry) { return entry.second.qp == &qp; });
}

void Srd::flush(const Qp& qp) {
  for_each_work([&](Work& work) {
    if (work.qp == &qp) {
      finish(work, Status::flushed);
    }
  });
}

void Srd::on_packet(LinkId link, Bytes packet) {
  const auto header = read_as<Packet>(packet);
  const Bytes payload = packet.subspan(sizeof header);
  if (header.kind == Packet::Kind::answer || header.kind == Packet::Kind::lost) {
    if (const auto work = works_.find(header.work); work != works_.end()) {
      on_answer(work->second, header, payload);
    }
  } else if (header.flight_us == 0) {
    serve(link, header, payload);
  } else {
    // It is held at this end, so that it can arrive after its sender has gone.
    engine_.after(std::chrono::microseconds(header.flight_us),
                  [=, this, held = std::vector(payload.begin(), payload.end())] {
                    serve(link, header, held);
                  });
  }
}

void Srd::for_each_work(const std::function<void(Work&)>& action) {
  for (auto next = works_.begin(); next != works_.end();) {
    const std::uint64_t id = next->first;
    action(next->second);
    next = works_.upper_bound(id);
  }
}

}  // namespace vnic::efa
