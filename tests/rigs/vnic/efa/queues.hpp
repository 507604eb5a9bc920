// The device's side of completion queues, queue pairs and address handles.
#pragma once

#include "core/chance.hpp"
#include "core/context.hpp"
#include "core/wire.hpp"
#include "efa/descriptors.hpp"

namespace vnic::efa {

class Srd;

class Cq : public Object {
 public:
  struct Shape {
    std::uint64_t address;  // of the program's ibv_cq
    std::uint32_t depth;
    std::uint32_t entry_size;
    bool with_source;
  };

  Cq(Context& context, Shape wanted, std::shared_ptr<Channel> channel);

  void push(Cqe entry);
  /// Takes back unread events, and returns how many the program has read.
  std::uint32_t retire_events();

  const Shape shape;
  const Region ring;
  const Region doorbell;
  Trap trap;

 private:
  [[nodiscard]] std::uint32_t unpolled() const;
  void arm();
  void fire();

  Counters& counters_;
  std::shared_ptr<Channel> channel_;
  std::uint32_t produced_ = 0;
  std::uint32_t events_ = 0;
  bool armed_ = false;
};

struct Route;

struct EfaPd : Pd {
  std::map<Place, std::weak_ptr<Route>> routes;
};

/// An entry of the device's address table. The handles of one PD for one GID share it.
struct Route {
  Route(Srd& transport, std::shared_ptr<EfaPd> owner, Place own, Place peer, Claims::Claim entry);
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  ~Route();

  [[nodiscard]] std::uint16_t number() const { return static_cast<std::uint16_t>(claim.number()); }

  Srd& srd;
  std::shared_ptr<EfaPd> pd;
  Place from;
  Place to;
  Claims::Claim claim;
  bool has_answered = false;
};

struct Ah : Object {
  explicit Ah(std::shared_ptr<Route> shared) : route(std::move(shared)) {}

  std::shared_ptr<Route> route;
};

struct Receive {
  std::uint16_t request_id = 0;
  std::size_t count = 0;
  std::array<Buffer, max_receive_sges> buffers{};
};

class Qp : public Object {
 public:
  static constexpr std::uint8_t endless_retries = 7;

  struct Shape {
    std::uint64_t address;  // of the program's ibv_qp
    bool reliable;          // SRD, or else UD
    ibv_qp_cap capacity;
    std::uint32_t send_slots;
    std::uint32_t receive_slots;
    std::shared_ptr<EfaPd> pd;
    std::shared_ptr<Cq> send_cq;
    std::shared_ptr<Cq> receive_cq;
  };

  Qp(Context& context, Srd& srd, Shape wanted, Claims::Claim claim);
  ~Qp() override;

  [[nodiscard]] std::uint16_t number() const { return static_cast<std::uint16_t>(claim_.number()); }
  [[nodiscard]] bool can_receive() const {
    return state == IBV_QPS_RTR || state == IBV_QPS_RTS || state == IBV_QPS_SQD;
  }

  /// Checks the transition and its attributes as the kernel's driver does.
  void modify(const ib_uverbs_modify_qp& request);
  /// Enters the error state, and flushes all work.
  void fail();

  /// The next request whose doorbell has been rung.
  std::optional<SendWqe> take_send();
  std::optional<Receive> take_receive();
  void complete_send(const SendWqe& wqe, Status status);
  void complete_receive(const Receive& receive, Status status, Cqe entry);
  void flush_posted();

  const Shape shape;
  const Place place;
  DeviceState& device;
  PostedWrites& posted_writes;
  const Region send_ring;
  const Region receive_ring;
  const Region send_doorbell;
  const Region receive_doorbell;
  Trap trap;
  Chance chance;
  ibv_qp_state state = IBV_QPS_RESET;
  std::uint32_t qkey = 0;
  std::uint32_t sq_psn = 0;
  std::uint8_t rnr_retry;
  /// For counting packets that were overtaken: the latest from each link, device and QP.
  std::map<std::tuple<LinkId, Place, std::uint16_t>, std::pair<std::uint64_t, std::uint32_t>>
      latest;

 private:
  void reset();
  void report(Cq& cq, Cqe entry) const;

  Srd& srd_;
  Claims::Claim claim_;
  std::uint16_t sends_taken_ = 0;
  std::uint16_t descriptors_taken_ = 0;
};

}  // namespace vnic::efa
