// All the mlx5 devices of one process.
#pragma once

#include "mlx5/qp.hpp"

namespace vnic::mlx5 {

class Mlx5Context;

class Adapters : public Transport, private Wire::Receiver {
 public:
  explicit Adapters(Machine& machine);

  bool step() override;
  [[nodiscard]] int descriptor() const override { return wire_.descriptor(); }
  [[nodiscard]] std::chrono::nanoseconds watch(std::chrono::nanoseconds idle) const override;

  void attach(Mlx5Context& context) { contexts_.push_back(&context); }
  void detach(Mlx5Context& context) { std::erase(contexts_, &context); }
  void attach(Srq& srq) { srqs_[{srq.place, srq.number()}] = &srq; }
  void detach(const Srq& srq) { srqs_.erase({srq.place, srq.number()}); }
  void attach(Qp& qp);
  void detach(Qp& qp);
  /// Posting a receive rings no doorbell, but in the error state it must still be flushed.
  void watch_receives(Qp& qp);
  [[nodiscard]] Srq* find_srq(Place place, std::uint32_t number) const;

  std::uint64_t new_attempt() { return ++last_attempt_; }
  void wake_after(Engine::Clock::duration time, const Qp& qp, std::uint64_t attempt);
  /// Room for one payload.
  std::span<std::byte> outbox() { return outbox_; }
  /// Refuses what the kernel would refuse as the path of a QP or an address handle.
  void check_path(Place from, bool global, std::uint8_t sgid_index, const Gid& dgid) const;
  /// Sets `packet.to` from its dlid, or on RoCE from `dgid`. Zero if it cannot arrive.
  LinkId route(Packet& packet, const Gid& dgid);
  void send(LinkId link, const Packet& packet, Bytes payload);
  void answer(LinkId link, Packet request, Syndrome syndrome, Bytes payload = {});

 private:
  using Number = std::pair<Place, std::uint32_t>;

  void on_packet(LinkId link, Bytes packet) override;
  void on_hangup(LinkId link) override;
  /// Null also for one that is lost.
  [[nodiscard]] Qp* find_qp(const Number& number) const;

  Engine& engine_;
  Fabric& fabric_;
  Wire wire_;
  std::vector<Mlx5Context*> contexts_;
  std::map<Number, Qp*> qps_;
  std::map<Number, Srq*> srqs_;
  std::set<Qp*> failed_;
  std::uint64_t last_attempt_ = 0;
  std::vector<std::byte> outbox_ = std::vector<std::byte>(Wire::max_payload);
};

}  // namespace vnic::mlx5
