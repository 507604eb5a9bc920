#pragma once

#include "base/list.hpp"
#include "eth_pmd/nic.hpp"

namespace railyard::eth {

class Port;

/// The part of a lane that the slow path watches. It is destroyed with the lane.
struct LaneShared {
  std::atomic<bool> heard = false;  ///< a packet has come from the other end
};

class Lane final : public pmd::Lane, public ListHook<> {
 public:
  Lane(std::shared_ptr<Nic> nic, const HeaderTemplate& header_template, std::size_t packet_size);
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
  void on_packet(rte_mbuf& packet);
  void on_other_packet(const Headers& headers, Bytes payload);
  void steer(const Headers& headers);
  void end(Error reason);
  void send_close();

  HeaderTemplate header_template_;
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
