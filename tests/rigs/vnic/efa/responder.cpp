// What a device does with a request that reaches it.
#include "efa/srd.hpp"

namespace vnic::efa {
namespace {

void count_if_overtaken(Qp& qp, LinkId link, const Packet& request) {
  auto& latest = qp.latest[{link, request.from, request.from_qp}];
  const std::pair position(request.work, request.offset);
  if (position >= latest) {
    latest = position;
  } else if (request.kind != Packet::Kind::notice) {
    ++qp.device.counters.reordered;
  }
}

std::uint16_t ah_for(const Qp& qp, Place sender) {
  const auto& routes = qp.shape.pd->routes;
  const auto found = routes.find(sender);
  return found == routes.end() ? unknown_ah : found->second.lock()->number();
}

/// Leaves the first `gap` bytes alone.
Status scatter(const Pd& pd, const Receive& receive, std::size_t gap, Bytes payload) {
  std::array<std::span<std::byte>, max_receive_sges> parts{};
  std::size_t room = 0;
  for (std::size_t i = 0; i < receive.count; ++i) {
    const Buffer& buffer = receive.buffers.at(i);
    const auto memory =
        pd.translate(buffer.key, buffer.address, buffer.length, IBV_ACCESS_LOCAL_WRITE);
    if (!memory) {
      return Status::bad_lkey;
    }
    parts.at(i) = *memory;
    room += memory->size();
  }
  if (room < gap + payload.size()) {
    return Status::bad_length;
  }
  for (const auto part : parts) {
    const std::size_t skipped = std::min(gap, part.size());
    const std::size_t size = std::min(payload.size(), part.size() - skipped);
    pd.store(part.subspan(skipped), payload.first(size));
    payload = payload.subspan(size);
    gap -= skipped;
  }
  return Status::ok;
}

}  // namespace

void Srd::serve(LinkId link, const Packet& request, Bytes payload) {
  if (!fabric_.connected(request.from, request.to)) {
    Packet report = request;
    report.kind = Packet::Kind::lost;
    wire_.send(link, {bytes_of(report)});
    return;
  }
  Qp* qp = addressee(request);
  if (!qp) {
    answer(link, request, Status::bad_destination_qp);
    return;
  }
  count_if_overtaken(*qp, link, request);
  if (request.kind == Packet::Kind::read || request.kind == Packet::Kind::write) {
    serve_rdma(*qp, link, request, payload);
  } else {
    deliver(*qp, link, request, payload);
  }
}

Qp* Srd::addressee(const Packet& request) {
  const auto found = qps_.find({request.to, request.to_qp});
  if (found == qps_.end()) {
    return nullptr;
  }
  Qp& qp = *found->second;
  if (!qp.can_receive() || qp.shape.reliable != request.reliable) {
    return nullptr;
  }
  const Hardware& hardware = qp.device.hardware;
  if (qp.qkey != request.qkey && hardware.checks_qkeys &&
      (request.kind == Packet::Kind::send || hardware.checks_rdma_qkeys)) {
    ++qp.device.counters.wrong_qkeys;
    return nullptr;
  }
  return &qp;
}

void Srd::serve_rdma(Qp& qp, LinkId link, const Packet& request, Bytes payload) {
  const bool reads = request.kind == Packet::Kind::read;
  const Buffer& remote = request.remote;
  const auto memory =
      qp.shape.pd->translate(remote.key, remote.address, remote.length,
                             reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
  if (fabric_.find(request.from)->hardware.part() != qp.device.hardware.part()) {
    answer(link, request, Status::feature_mismatch);
  } else if (ah_for(qp, request.from) == unknown_ah) {
    answer(link, request, Status::unknown_peer);
  } else if (!memory) {
    answer(link, request, Status::bad_remote_address);
  } else if (reads) {
    if (request.length > 0) {
      qp.posted_writes.flush_for_read(*qp.shape.pd, remote.key);
    }
    answer(link, request, Status::ok, memory->subspan(request.offset, request.length));
  } else {
    qp.posted_writes.post(
        qp.number(), {qp.shape.pd.get(), remote.key, remote.address + request.offset}, payload);
    answer(link, request, Status::ok);
  }
}

void Srd::deliver(Qp& qp, LinkId link, const Packet& request, Bytes payload) {
  const auto receive = qp.take_receive();
  if (!receive) {
    answer(link, request, Status::receiver_not_ready);
    return;
  }
  Status status = Status::ok;
  Cqe entry{};
  entry.ah = ah_for(qp, request.from);
  entry.source_qp = request.from_qp;
  entry.has_immediate = request.has_immediate;
  entry.immediate = request.immediate;
  if (request.kind == Packet::Kind::notice) {
    entry.operation = Operation::write;
    entry.length = static_cast<std::uint16_t>(request.remote.length);
    entry.source[0] = static_cast<std::uint8_t>(request.remote.length >> 16);
    entry.source[1] = static_cast<std::uint8_t>(request.remote.length >> 24);
  } else {
    const std::size_t gap = qp.shape.reliable ? 0 : grh_size;
    status = scatter(*qp.shape.pd, *receive, gap, payload);
    entry.length = static_cast<std::uint16_t>(gap + payload.size());
    if (entry.ah == unknown_ah && qp.shape.receive_cq->shape.with_source) {
      entry.source = request.from.gid();
    }
  }

  // The answer goes first: the program may exit as soon as it sees the completion.
  if (status == Status::ok) {
    ++qp.device.counters.receives;
    answer(link, request, Status::ok);
  } else {
    answer(link, request,
           status == Status::bad_length ? Status::remote_bad_length : Status::remote_abort);
  }
  qp.complete_receive(*receive, status, entry);
  if (status == Status::bad_lkey) {
    qp.fail();
  }
}

void Srd::answer(LinkId link, Packet request, Status status, Bytes payload) {
  request.kind = Packet::Kind::answer;
  request.status = status;
  wire_.send(link, {bytes_of(request), payload});
}

}  // namespace vnic::efa
