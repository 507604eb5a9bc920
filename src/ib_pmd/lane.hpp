#pragma once

#include <cstdint>
#include <memory>

#include "ib_pmd/lane_shared.hpp"
#include "pmd/lane.hpp"

namespace railyard::ib {

/// Sends a lane's frames and copies, and closes it. Its `SrqGroup` receives for it. A short frame
/// is built in the lane's own WQE, which is the ready room while the send queue can take it. The
/// lane's hook lists it with that queue, and later with the closing lanes.
///
/// On RC, closing a lane stops its queue pair. On XRC other lanes share that, so each side lets its
/// copies finish and then sends a FIN. The queue pairs are stopped only if that takes too long.
class Lane final : public pmd::Lane, public ListHook<> {
 public:
  explicit Lane(std::shared_ptr<LaneShared> shared);
  ~Lane() override;

  void commit(std::size_t size, pmd::Flush when) override;
  void flush() override { queue_.flush(); }
  void expect_frames(unsigned count) override;

  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override;
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size) override;
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  pmd::CopyState write(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  std::shared_ptr<pmd::Gate> gate() override { return gate_; }

  void close() override;
  void abort() override;

  // For its `SrqGroup`.

  [[nodiscard]] const LaneShared& shared() const { return *shared_; }
  [[nodiscard]] ConnectedQp& qp() const { return *shared_->out; }
  /// The lane joins `closing` when it begins to close. `user` is null if it was never attached.
  void start(SendRoom& room, verbs::ReceivePool& receives, List<Lane>& closing,
             pmd::LaneUser* user);
  void deliver(Bytes frame) {
    if (delivering_) [[likely]] {
      user_->on_frame(frame);
    }
  }
  void on_fin(bool rail_ok);
  void close_if_stopped();
  /// Call it in each poll until `has_ended`. `caught_up` says that the completion queue is empty.
  void advance_close(Deadline now, bool caught_up);
  [[nodiscard]] bool has_ended() const { return stage_ == Stage::ended; }
  /// For a lane that has ended: sends its FIN if that is still due, and says whether it is done.
  bool can_destroy();

  // For its send queue.

  void clear_ready() { ready_end_ = ready_; }
  void on_buffer_returned() { --held_buffers_; }
  void on_batch_done(std::uint64_t cookie);
  void on_batch_abandoned() { --batches_; }

 private:
  enum class Stage : std::uint8_t { unstarted, open, closing, ended };
  enum class Room : std::uint8_t {
    wqe,
    staged,  ///< also in `wqe_`, from which verbs copies the frame
    buffer,
  };

  std::byte* make_room(std::size_t size) override;
  void set_ready();
  void commit_general(std::size_t size, pmd::Flush when);
  bool take_buffer();
  pmd::CopyState copy(bool write, std::span<const pmd::Copy> copies, std::uint64_t cookie);
  void begin_closing();
  bool leave_shared_pairs(Deadline now, bool caught_up);
  void send_fin();
  void fence_peer();
  [[nodiscard]] bool peer_can_reach_memory() const;
  [[nodiscard]] Error closing_reason() const;

  SendQueue& queue_;
  Room room_ = Room::buffer;  ///< of the last claim
  bool delivering_ = false;
  Stage stage_ = Stage::unstarted;
  pmd::LaneUser* user_ = nullptr;
  mlx5::InlineWqe wqe_;

  Destination destination_;
  SendRoom* shared_room_ = nullptr;
  verbs::ReceivePool* receives_ = nullptr;
  unsigned expected_frames_ = 0;
  SendBuffer* claimed_ = nullptr;
  unsigned held_buffers_ = 0;
  unsigned batches_ = 0;

  List<Lane>* closing_ = nullptr;
  bool exposed_ = false;
  bool aborted_ = false;
  bool fin_sent_ = false;
  std::optional<Errc> peer_fin_;
  Deadline close_deadline_ = no_deadline;
  unsigned polls_overdue_ = 0;
  bool rail_ok_ = false;

  std::shared_ptr<LaneShared> shared_;
  std::shared_ptr<pmd::Gate> gate_;
};

}  // namespace railyard::ib
