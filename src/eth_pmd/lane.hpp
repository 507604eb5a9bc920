#pragma once

#include "base/list.hpp"
#include "eth_pmd/nic.hpp"
#include "eth_pmd/packet_cipher.hpp"

namespace railyard::eth {

class Port;

/// The part of a lane that the slow path watches. It is destroyed with the lane.
struct LaneShared {
  void answer_ping(Nic& nic, const Headers& headers, Bytes payload);

  std::atomic<bool> heard = false;        ///< a packet has come from the other end
  std::optional<PongSealer> pong_sealer;  ///< if the lane is encrypted
};

class Lane final : public pmd::Lane, public ListHook<> {
 public:
  /// `packet_size` is the most that a packet carries after its `Headers`.
  Lane(std::shared_ptr<Nic> nic, const HeaderTemplate& header_template, std::size_t packet_size,
       const std::optional<pmd::LaneKeys>& keys);
  ~Lane() override { send_close(); }

  [[nodiscard]] LaneKey key() const { return other_end(header_template_.headers().lane); }
  [[nodiscard]] std::weak_ptr<LaneShared> shared() const { return shared_; }

  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override;
  bool is_cut() override;
  void close() override;

 private:
  friend class Port;

  std::byte* make_room(std::size_t size) override;
  void commit_in_fragments(Bytes frame);
  /// Sends the port's next mbuf, in which `size` bytes of a frame lie.
  void enqueue(std::size_t size, std::uint8_t fragment = 0, std::uint16_t frame = 0);
  /// Sends a control packet, whose payload is padded with zeros to `padded_size`.
  void post(Type type, Bytes payload = {}, std::size_t padded_size = 0);
  void on_packet(rte_mbuf& packet);
  void on_rejected_packet(const Headers& headers, std::size_t size);
  void on_other_packet(const Headers& headers, Bytes payload, std::optional<std::uint64_t> number);
  void steer(const Headers& headers);
  void end(Error reason);
  void send_close();

  HeaderTemplate header_template_;
  std::unique_ptr<PacketCipher> cipher_;  ///< null if the lane is in the clear
  Port* port_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  bool in_fragments_ = false;  ///< the last claim is too long for one packet
  bool heard_ = false;
  bool peer_knows_end_ = false;
  std::uint16_t frames_in_fragments_ = 0;
  std::optional<Error> reason_;  ///< set once the lane is closing

  Deadline first_unanswered_ping_{};
  Deadline last_ping_{};
  unsigned unanswered_pings_ = 0;
  unsigned steerings_ = 0;
  unsigned misdirected_ = 0;  ///< how many packets have come from `wrong_port_`
  rte_be16_t wrong_port_ = 0;

  std::shared_ptr<Nic> nic_;
  std::shared_ptr<LaneShared> shared_ = std::make_shared<LaneShared>();
};

}  // namespace railyard::eth
