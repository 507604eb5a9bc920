// The transport of all EFA devices in one process: SRD, and UD as SRD that ignores its answers.
#pragma once

#include "efa/packet.hpp"
#include "efa/queues.hpp"

namespace vnic::efa {

/// A work request can be late three times: in reading its buffer, in flight, and in completing.
/// RDMA moves in pieces, in any order. requester.cpp and responder.cpp hold the two roles.
class Srd : public Transport, private Wire::Receiver {
 public:
  explicit Srd(Machine& machine);

  bool step() override;
  [[nodiscard]] int descriptor() const override { return wire_.descriptor(); }

  void attach(Qp& qp);
  void detach(const Qp& qp);
  void attach(Route& route);
  void detach(const Route& route);
  /// Ends the QP's work without completions.
  void cancel(const Qp& qp);
  void flush(const Qp& qp);

 private:
  /// A work request, from its doorbell to its completion.
  struct Work {
    std::uint64_t id;
    Qp* qp;
    SendWqe wqe;
    Route* route = nullptr;
    std::uint32_t length = 0;
    std::uint32_t piece_size = 0;
    std::vector<std::uint32_t> unsent{};  // offsets, the next one last
    std::uint32_t unanswered = 0;
    unsigned refusals = 0;
    LinkId link = 0;
    /// What waits for a cut to be restored, and since when it has been seen.
    std::vector<std::function<void(Work&)>> stalled{};
    std::optional<Engine::Clock::time_point> cut_since{};
  };
  using Number = std::pair<Place, std::uint16_t>;

  void on_packet(LinkId link, Bytes packet) override;
  void on_hangup(LinkId link) override;

  // The requester.
  void begin(Qp& qp, const SendWqe& wqe);
  Status prepare(Work& work);
  void launch_next(Work& work);
  void transmit(Work& work, Packet::Kind kind, std::uint32_t offset);
  void on_answer(Work& work, const Packet& answer, Bytes payload);
  void on_accepted(Work& work, const Packet& answer, Bytes payload);
  void finish_soon(Work& work, Status status);
  void finish(Work& work, Status status);
  void watch_for_cuts();
  [[nodiscard]] bool connected(const Work& work) const;
  /// Does nothing if the work has ended by then.
  void later(const Work& work, Engine::Clock::duration delay, std::function<void(Work&)> action);
  /// The action may end any work.
  void for_each_work(const std::function<void(Work&)>& action);

  // The responder.
  void serve(LinkId link, const Packet& request, Bytes payload);
  Qp* addressee(const Packet& request);
  void serve_rdma(Qp& qp, LinkId link, const Packet& request, Bytes payload);
  void deliver(Qp& qp, LinkId link, const Packet& request, Bytes payload);
  void answer(LinkId link, Packet request, Status status, Bytes payload = {});

  Engine& engine_;
  Fabric& fabric_;
  Wire wire_;
  std::map<Number, Qp*> qps_;
  std::map<Number, Route*> routes_;
  std::map<std::uint64_t, Work> works_;
  std::uint64_t last_work_ = 0;
  bool watching_ = false;
};

}  // namespace vnic::efa
