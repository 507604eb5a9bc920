#pragma once

#include <unordered_map>

#include "base/counter.hpp"
#include "eth_pmd/lane.hpp"
#include "eth_pmd/reassembly.hpp"

namespace railyard::eth {

/// A worker's slot on a NIC. While it has no lanes, it leaves its queue to the slow path.
class Port final : public pmd::Port {
 public:
  Port(std::shared_ptr<Nic> nic, WorkerSlot slot);
  ~Port() override;

  [[nodiscard]] WorkerSlot slot() const { return slot_; }

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return -1; }
  bool prepare_wait() override { return closing_.empty() && inbox_.empty() && tx_count_ == 0; }
  [[nodiscard]] std::uint64_t stray_frames() const override { return stray_frames_.get(); }

 private:
  friend class Lane;

  /// Makes sure of `count` spare mbufs, and of room for them in the transmit buffer.
  bool reserve(std::size_t count) {
    return (spare_count_ >= count && tx_count_ + count <= tx_buffer_.size()) || make_room(count);
  }
  bool make_room(std::size_t count);
  /// The lanes share the port's room, so only one at a time may hold a claim.
  bool begin_claim(const Lane& lane, std::size_t packets) {
    if (claimant_ != nullptr && claimant_ != &lane) [[unlikely]] {
      wanted_ = packets;
      return false;
    }
    claimant_ = reserve(packets) ? &lane : nullptr;
    return claimant_ != nullptr;
  }
  [[nodiscard]] rte_mbuf& next_mbuf() const { return *spare_mbufs_[spare_count_ - 1]; }
  /// Writes the headers of `next_mbuf`, and moves it to the transmit buffer.
  void enqueue(const HeaderTemplate& header_template, std::size_t size, std::uint8_t fragment = 0,
               std::uint16_t frame = 0);
  void flush();

  Lane* find(LaneKey key);
  void on_stray(Packet packet);
  std::size_t end_lanes();
  void leave_queue();

  const std::shared_ptr<Nic> nic_;
  Queue& queue_;
  Ring<rte_mbuf>& inbox_;
  const Queue::Role role_;
  const WorkerSlot slot_;
  const bool offloads_checksums_;
  bool gave_lcore_id_ = false;
  std::size_t wanted_ = 0;  ///< how many packets a failed claim needed

  std::size_t spare_count_ = 0;
  std::size_t tx_count_ = 0;
  const Lane* claimant_ = nullptr;  ///< until its commit, or the next poll
  Lane* latest_ = nullptr;          ///< the last lane to have received
  List<Lane> closing_;
  std::unordered_map<LaneKey, std::unique_ptr<Lane>> lanes_;
  std::array<rte_mbuf*, max_fragments> spare_mbufs_{};
  Burst tx_buffer_{};

  Counter stray_frames_;
  Reassembly reassembly_;
  /// A frame that is being built, and will go in fragments.
  alignas(8) std::array<std::byte, pmd::standard_frame_size> unfragmented_{};
};

}  // namespace railyard::eth
