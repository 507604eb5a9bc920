#include "mlx5/adapters.hpp"

#include "mlx5/context.hpp"

namespace vnic::mlx5 {

Adapters::Adapters(Machine& machine)
    : engine_(machine.engine), fabric_(machine.fabric), wire_(fabric_, "mlx5", *this) {}

bool Adapters::step() {
  bool worked = false;
  for (Mlx5Context* context : contexts_) {
    worked |= context->poll();
  }
  std::erase_if(failed_, [](Qp* qp) { return qp->state() != IBV_QPS_ERR || qp->is_lost(); });
  for (Qp* qp : failed_) {
    worked |= qp->flush_receives();
  }
  return wire_.poll() || worked;
}

// A program that has taken over its queues makes no call that the model could notice.
std::chrono::nanoseconds Adapters::watch(std::chrono::nanoseconds idle) const {
  using namespace std::chrono_literals;
  return std::clamp<std::chrono::nanoseconds>(idle / 4, 25us, qps_.empty() ? 20ms : 5ms);
}

void Adapters::attach(Qp& qp) {
  qps_[{qp.place, qp.number()}] = &qp;
  qp.device.qp_owners.at(qp.number() - first_qp) = fabric_.process();
  if (qp.shape.doorbell) {
    qp.shape.doorbell->qps.push_back(&qp);
  }
}

void Adapters::detach(Qp& qp) {
  if (qp.shape.doorbell) {
    std::erase(qp.shape.doorbell->qps, &qp);
  }
  qp.device.qp_owners[qp.number() - first_qp] = 0;
  qps_.erase({qp.place, qp.number()});
  failed_.erase(&qp);
}

void Adapters::watch_receives(Qp& qp) {
  if (qp.shape.receives.depth > 0) {
    failed_.insert(&qp);
  }
}

Qp* Adapters::find_qp(const Number& number) const {
  const auto found = qps_.find(number);
  return found == qps_.end() || found->second->is_lost() ? nullptr : found->second;
}

Srq* Adapters::find_srq(Place place, std::uint32_t number) const {
  const auto found = srqs_.find({place, number});
  return found == srqs_.end() ? nullptr : found->second;
}

void Adapters::wake_after(Engine::Clock::duration time, const Qp& qp, std::uint64_t attempt) {
  engine_.after(time, [this, number = Number(qp.place, qp.number()), attempt] {
    if (Qp* sleeper = find_qp(number)) {
      sleeper->on_timer(attempt);
    }
  });
}

void Adapters::check_path(Place from, bool global, std::uint8_t sgid_index, const Gid& dgid) const {
  const Port own = fabric_.port_at(from);
  if (!global) {
    require(!own.hardware.roce && !own.hardware.grh_required);
    return;
  }
  require(sgid_index < own.gid_count());
  const auto framing = own.framing_at(sgid_index);
  require(framing.has_value(), ENODATA);
  if (own.hardware.roce) {
    require(has_ipv4(*framing) == Port::holds_ipv4(dgid));
    // The kernel asks the neighbour for its MAC address, unless it can read that from the GID.
    const auto peer = Port::named_by(dgid, *framing);
    require(framing == Framing::v1_link_local ||
                (peer && fabric_.connected(from, *peer) &&
                 (!has_ipv4(*framing) || fabric_.find(*peer)->hardware.ip)),
            ETIMEDOUT);
  }
}

LinkId Adapters::route(Packet& packet, const Gid& dgid) {
  const auto to = packet.framing == Framing::infiniband ? Place::of_lid(packet.dlid)
                                                        : Port::named_by(dgid, packet.framing);
  const std::uint32_t index = packet.to_qp - first_qp;
  if (!to || index >= most_qps || !fabric_.connected(packet.from, *to)) {
    return 0;
  }
  const Port far = fabric_.port_at(*to);
  if ((packet.global ? dgid != Port::gid_of(*to, packet.framing) : far.hardware.grh_required) ||
      std::min(packet.piece, packet.mtu) >
          std::min(fabric_.port_at(packet.from).mtu(), far.mtu())) {
    return 0;
  }
  packet.to = *to;
  const DeviceState& device = *fabric_.find(*to);
  const std::uint32_t owner = device.qp_owners[index];
  return owner == 0 || device.hardware.model != Model::mlx5 ? 0 : wire_.link_to(to->host, owner);
}

void Adapters::send(LinkId link, const Packet& packet, Bytes payload) {
  wire_.send(link, {bytes_of(packet), payload});
}

void Adapters::answer(LinkId link, Packet request, Syndrome syndrome, Bytes payload) {
  request.is_answer = true;
  request.syndrome = syndrome;
  send(link, request, payload);
}

void Adapters::on_packet(LinkId link, Bytes packet) {
  const auto header = read_as<Packet>(packet);
  const Bytes payload = packet.subspan(sizeof header);
  if (header.is_answer) {
    if (Qp* qp = find_qp({header.from, header.from_qp})) {
      qp->on_answer(header, payload);
    }
  } else if (Qp* qp = find_qp({header.to, header.to_qp});
             qp && fabric_.connected(header.from, header.to)) {
    qp->on_request(link, header, payload);
  } else if (header.type != IBV_QPT_UD) {
    answer(link, header, Syndrome::no_answer);
  }
}

void Adapters::on_hangup(LinkId link) {
  for (const auto& [number, qp] : qps_) {
    if (!qp->is_lost()) {
      qp->on_hangup(link);
    }
  }
}

}  // namespace vnic::mlx5
