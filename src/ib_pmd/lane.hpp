#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "ib_pmd/buffers.hpp"
#include "ib_pmd/link.hpp"
#include "pmd/lane.hpp"

namespace railyard::ib {

/// The sending side of one RC queue pair. Its port receives for it, and drains it.
class Lane final : public pmd::Lane {
 public:
  explicit Lane(std::shared_ptr<Link> link);
  ~Lane() override;

  std::byte* claim(std::size_t size) override;
  void commit(std::size_t size, pmd::Flush when) override;
  void flush() override;

  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override;
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size) override;
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  pmd::CopyState write(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  std::shared_ptr<pmd::Gate> gate() override { return gate_; }

  void close() override;

  // For the port.

  [[nodiscard]] Link& link() const { return *link_; }
  void start(SendPool& pool, pmd::LaneUser& user);
  void deliver(Bytes frame) {
    if (!closed_) [[likely]] {
      user_->on_frame(frame, 0);
    }
  }
  /// Work request `number` has succeeded, and so have all before it.
  void complete(std::uint64_t number);
  void stop_posting() { posting_ = false; }
  /// Once the queue pair is drained: gives back what the lane holds, and tells the user.
  /// `status` is that of the first completion that failed other than by being flushed.
  void finish(ibv_wc_status status);

 private:
  struct Batch {
    std::uint64_t last_request;
    std::uint64_t cookie;
  };

  [[nodiscard]] bool has_room_for(unsigned requests) const;
  void set_progress(std::uint64_t issued, std::uint64_t completed);
  bool take_buffer();
  void give_back(SendBuffer& buffer);
  void post(ibv_send_wr& first);
  void on_post_refused(int number);
  pmd::CopyState copy(ibv_wr_opcode opcode, std::span<const pmd::Copy> copies,
                      std::uint64_t cookie);
  [[nodiscard]] Error closing_reason(ibv_wc_status status) const;

  ibv_qp* pair_;
  SendPool* pool_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  unsigned inline_size_;
  bool posting_ = false;
  bool closed_ = false;  ///< by the user

  // Work requests are numbered from 1.
  std::uint64_t issued_ = 0;
  std::uint64_t signalled_ = 0;
  std::uint64_t completed_ = 0;

  SendBuffer* claimed_ = nullptr;
  SendList unposted_;
  bool wants_signal_ = false;
  SendList in_flight_;
  unsigned held_buffers_ = 0;

  std::uint64_t batches_posted_ = 0;
  std::uint64_t batches_completed_ = 0;
  std::array<Batch, 128> batches_{};

  std::shared_ptr<Link> link_;
  std::shared_ptr<pmd::Gate> gate_;
};

}  // namespace railyard::ib
