#pragma once

#include "base/list.hpp"
#include "eth_pmd/nic.hpp"

namespace railyard::eth {

class Port;

/// The slow path's view of a lane, which ends when the lane does.
struct Life {
  std::atomic<bool> heard = false;  ///< from its other end
};

class Lane final : public pmd::Lane, public ListHook<> {
 public:
  Lane(std::shared_ptr<Nic> nic, const Envelope& envelope, std::size_t packet_size);
  ~Lane() override { hang_up(); }

  [[nodiscard]] LaneKey key() const { return other_end(envelope_.headers().lane); }
  [[nodiscard]] std::weak_ptr<Life> life() const { return life_; }

  std::byte* make_room(std::size_t size) override;
  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override;
  bool is_cut() override;
  void close() override;

 private:
  friend class Port;

  void commit_in_pieces(Bytes frame);
  void on_packet(rte_mbuf& packet);
  void on_other_packet(const Headers& headers, Bytes payload);
  void steer(const Headers& headers);
  void end(Error reason);
  void hang_up();

  Envelope envelope_;
  Port* port_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  bool in_pieces_ = false;  ///< the last claim
  bool heard_ = false;
  bool peer_knows_end_ = false;
  std::uint16_t frames_in_pieces_ = 0;
  std::optional<Error> reason_;  ///< once it is closing

  unsigned unanswered_pings_ = 0;
  unsigned steerings_ = 0;
  unsigned misdirected_ = 0;  ///< packets from `wrong_port_`
  rte_be16_t wrong_port_ = 0;

  std::shared_ptr<Nic> nic_;
  std::shared_ptr<Life> life_ = std::make_shared<Life>();
};

}  // namespace railyard::eth
