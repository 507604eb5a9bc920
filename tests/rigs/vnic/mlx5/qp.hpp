// An mlx5 queue pair: RC, XRC or UD. qp.cpp has its states and its send queue, and requester.cpp
// and responder.cpp its two roles.
#pragma once

#include <deque>

#include "core/chance.hpp"
#include "mlx5/doorbell.hpp"
#include "mlx5/packet.hpp"

namespace vnic::mlx5 {

class Qp : public Object {
 public:
  struct Shape {
    std::uint64_t address;  // of the program's ibv_qp
    ibv_qp_type type;
    ibv_qp_cap capacity;
    std::uint32_t user_index;
    bool scatters_receives;
    bool scatters_reads;
    std::uint64_t send_ring;
    std::uint32_t send_blocks;
    ReceiveQueue::Shape receives;  // its record is the send queue's too
    // Each is null if the type has none.
    std::shared_ptr<Pd> pd{};
    std::shared_ptr<Cq> send_cq{};
    std::shared_ptr<Cq> receive_cq{};
    std::shared_ptr<Srq> srq{};
    std::shared_ptr<Xrcd> xrcd{};
    std::shared_ptr<Doorbell> doorbell{};
  };

  Qp(Context& context, Adapters& adapters, Shape wanted);
  ~Qp() override;

  [[nodiscard]] std::uint32_t number() const { return first_qp + claim_.number(); }
  [[nodiscard]] ibv_qp_state state() const { return state_; }
  [[nodiscard]] const ib_uverbs_modify_qp& attributes() const { return attributes_; }
  /// Its device has been removed since it was made.
  [[nodiscard]] bool is_lost() const { return device.life != device_life_; }
  void modify(const ib_uverbs_modify_qp& request);

  // For its doorbell. Each returns how many WQEs it fetched.
  std::size_t fetch_through(std::uint64_t doorbell);
  std::size_t fetch_recorded();
  /// Acts on what it has fetched.
  void start();
  [[nodiscard]] bool has_unfetched() const;
  [[nodiscard]] const WqeWords& last_fetched() const { return last_fetched_; }

  void on_request(LinkId link, const Packet& request, Bytes payload);
  void on_answer(const Packet& answer, Bytes payload);
  void on_hangup(LinkId link);
  /// Ends the pause that began with this attempt.
  void on_timer(std::uint64_t attempt);
  /// In the error state. Says whether there were any.
  bool flush_receives();

  const Shape shape;
  const Place place;
  DeviceState& device;
  Trap trap;
  Events events;

 private:
  /// A WQE, from its doorbell to its completion.
  struct Work {
    std::uint16_t index;
    std::uint8_t opcode;
    std::uint8_t flags;
    std::uint32_t immediate;
    std::uint32_t srq = 0;
    mlx5_wqe_raddr_seg remote{};
    mlx5_wqe_av datagram{};
    std::vector<std::byte> inline_data{};
    Buffers buffers{};
    std::uint64_t length = 0;
  };
  /// A place in the send queue.
  struct Cursor {
    std::size_t work = 0;
    std::uint32_t offset = 0;
  };
  /// Where the messages of a request go.
  struct Target {
    Srq* srq;
    const Pd* pd;
    Cq* cq;
    std::uint32_t user_index;
  };
  /// A receive that a message has begun to fill.
  struct Filling {
    Receive receive;
    std::uint32_t srq;
  };

  void check(const ib_uverbs_modify_qp& request, ibv_qp_state next, std::uint32_t mask) const;
  [[nodiscard]] Framing framing() const;
  [[nodiscard]] std::uint32_t mtu() const;
  void store(const ib_uverbs_modify_qp& request, std::uint32_t mask);
  void reset();
  void enter_error();
  [[nodiscard]] std::uint16_t recorded() const;
  std::size_t fetch_until(std::uint16_t end);
  void fetch();
  [[nodiscard]] Work parse(Bytes wqe) const;
  [[noreturn]] void malformed(const std::string& fault) const;

  // The requester.
  void pump();
  [[nodiscard]] Syndrome fault_in(const Work& work) const;
  [[nodiscard]] Packet packet_for(const Work& work, std::uint32_t offset) const;
  std::optional<Bytes> payload_of(const Work& work, const Packet& packet);
  /// False if it must wait, or has failed.
  bool transmit(const Work& work);
  void send_datagram(const Work& work);
  /// Whether the path of a packet is paused. If so, it tries again soon, or has given up.
  bool is_held_back(LinkId link, const Packet& packet);
  void on_accepted(const Packet& answer, Bytes payload);
  void on_silence();
  void on_not_ready(std::uint8_t timer);
  void pause(Engine::Clock::duration time);
  void complete(Syndrome syndrome, Bytes scattered = {});
  void fail(Syndrome syndrome);

  // The responder.
  [[nodiscard]] std::optional<Target> target_of(std::uint32_t srq) const;
  [[nodiscard]] bool expects(const Packet& request) const;
  std::optional<Receive> take_receive(const Target& target);
  Syndrome serve(const Packet& request, Bytes payload, Bytes& response);
  Syndrome serve_send(const Target& target, const Packet& request, Bytes payload);
  Syndrome refuse(Syndrome syndrome);
  void receive_datagram(const Packet& request, Bytes payload);
  [[nodiscard]] mlx5_cqe64 entry_for(const Target& target, const Receive& receive) const;
  void deliver(const Target& target, const Receive& receive, const Packet& request,
               Bytes scattered);
  void fail_filling(Syndrome syndrome);

  Machine& machine_;
  Adapters& adapters_;
  PostedWrites& posted_writes_;
  std::uint32_t device_life_;
  Claims::Claim claim_;
  std::optional<Claims::Claim> claim_of_type_;
  Chance chance_;
  ibv_qp_state state_ = IBV_QPS_RESET;
  /// Its sq_psn is that of the oldest packet without an answer, and its rq_psn the next expected.
  ib_uverbs_modify_qp attributes_{};

  std::uint16_t fetched_ = 0;  // in blocks
  WqeWords last_fetched_{};
  std::deque<Work> works_;
  std::uint32_t answered_ = 0;  // bytes of the first work
  Cursor next_;
  std::uint32_t packets_in_flight_ = 0;
  std::uint32_t bytes_in_flight_ = 0;
  /// Changes whenever it goes back, so that older answers and timers are known.
  std::uint64_t attempt_ = 0;
  bool paused_ = false;
  std::optional<Engine::Clock::time_point> held_since_;
  unsigned silences_ = 0;
  unsigned refusals_ = 0;
  LinkId link_ = 0;

  ReceiveQueue receives_;
  std::optional<Filling> filling_;
  bool heard_ = false;
};

}  // namespace vnic::mlx5
