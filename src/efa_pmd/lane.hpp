#pragma once

#include <unordered_map>

#include "efa_pmd/lane_shared.hpp"
#include "efa_pmd/pools.hpp"

namespace railyard::efa {

class Port;

/// The worker's half of a lane: an address on its port's queue pairs, and what is waiting to go
/// there. A frame needs an address handle here. A copy also needs the peer to hold one for this
/// device, and to name its RDMA queue pair. Either handle may be recalled when a table is full, and
/// is then asked for again.
class Lane final : public pmd::Lane, public ListHook<> {
 public:
  Lane(std::shared_ptr<LaneShared> shared, const Gid& peer, const LaneOffer& offer,
       CommonCaps common);
  ~Lane() override;

  void commit(std::size_t size, pmd::Flush when) override;
  void flush() override;
  void expect_frames(unsigned count) override;

  std::optional<pmd::RemoteMemory> expose(const pmd::LocalMemory& memory) override;
  std::optional<pmd::Import> import(const pmd::RemoteMemory& memory, std::size_t size) override;
  pmd::CopyState read(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  pmd::CopyState write(std::span<const pmd::Copy> copies, std::uint64_t cookie) override;
  [[nodiscard]] std::optional<std::uint64_t> batch_at_fault() const override;
  std::shared_ptr<pmd::Gate> gate() override { return shared_; }

  bool is_cut() override;
  void close() override;

  // For the port.

  [[nodiscard]] std::uint32_t token() const { return shared_->token; }
  [[nodiscard]] bool is_open() const { return stage_ == Stage::open; }
  /// Whether the lane has ended, and the device holds nothing of it.
  [[nodiscard]] bool can_destroy() const {
    return stage_ == Stage::ended && frames_in_flight_ == 0;
  }
  void start(Port& port, pmd::LaneUser& user);

  void deliver(Bytes frame) {
    if (delivering_) [[likely]] {
      user_->on_frame(frame);
    }
  }
  /// Gives back the buffer that is ready, or claimed, for the next frame.
  void release_room();
  void on_read_request(Bytes packet);
  void on_sent(SendBuffer& frame, VendorError error, Deadline now);
  void on_copy_done(CopyRequest& request, VendorError error, Deadline now);
  /// The RDMA queue pair was replaced while this request was in it.
  void on_copy_lost(CopyRequest& request);
  void on_event(LaneEvent& event);

  /// Does the lane's rare work, after `Port::schedule`, and returns when it next needs to.
  /// `caught_up` says that every frame that came before the latest event has been delivered.
  Deadline service(Deadline now, bool caught_up);
  void fail(Error reason, Fin fin = {});

 private:
  enum class Stage : std::uint8_t { open, closing, ended };

  /// An address handle, here or at the peer, that the slow path gets for the lane and may recall.
  struct Lease {
    enum class State : std::uint8_t {
      none,
      asked,
      held,
      returning,  ///< it goes back once nothing in flight uses it
    };

    [[nodiscard]] bool held() const { return state == State::held; }

    State state = State::none;
    bool wanted = false;
    bool recalled = false;
    bool fresh = false;  ///< the user has not had a poll in which to use it
  };

  static constexpr unsigned max_batches = 64;
  static constexpr std::uint64_t bit_of(unsigned batch) { return std::uint64_t{1} << batch; }
  /// The batches in flight: one set for the lane's own copies, and one for its reads for the peer.
  struct Batches {
    std::uint64_t busy = 0;  ///< a bit for each batch
    std::array<std::uint8_t, max_batches> copies_left{};
  };
  struct Copying {
    Batches own;
    Batches for_peer;
    std::array<std::uint64_t, max_batches> cookies{};
    std::uint64_t sent_as_requests = 0;  ///< the bits of `own` that are emulated writes
    std::uint64_t nic_writes = 0;        ///< the bits of `own` that are RDMA writes
    std::uint64_t to_confirm = 0;        ///< the bits of `for_peer` that await confirming
  };

  // Frames.
  std::byte* make_room(std::size_t size) override;
  void prepare_room();
  SendBuffer* take_buffer();
  void give_back(SendBuffer& frame);
  void post_frames(unsigned limit);
  void on_blocked();
  void on_unusual_send(SendBuffer& frame, VendorError error, Deadline now);
  void on_post_refused(int number);

  void on_handle(AddressHandle handle);
  void review_leases();
  void review_lease(Lease& lease, bool needed, bool in_use, void (LaneControl::*ask)(),
                    void (LaneControl::*give)());
  void update_posting();
  Deadline advance_close(Deadline now, bool caught_up);
  [[nodiscard]] Error error_of(VendorError error) const;

  // One-sided copies, in lane_copies.cpp.
  Copying& copying();
  pmd::CopyState copy(CopyRequest::Kind kind, std::span<const pmd::Copy> copies,
                      std::uint64_t cookie);
  void queue_copy(const CopyOrder& order);
  unsigned begin_batch(std::size_t copies, std::uint64_t cookie);
  void read_back(unsigned batch);
  void end_batch(unsigned batch);
  void post_copies();
  void post_or_schedule_copies();
  void on_copy_failed(CopyRequest& request, VendorError error);
  void on_copy_cancelled(const CopyRequest& request);
  void fail_for_copy(const CopyOrder& copy, VendorError error);
  void on_rdma_qp(QueueAddress rdma_qp);

  // Writes where the device has none, in emulated_writes.cpp.
  void allow_reads_into(const pmd::LocalMemory& memory);
  pmd::CopyState send_read_request(std::span<const pmd::Copy> copies, std::uint64_t cookie);
  void queue_read_request(SendBuffer& frame, ReadRequest read_request, std::size_t body_size);
  void read_for_peer(unsigned batch, Decoder segments);
  void confirm_reads();

  // Every frame touches these members.
  Port* port_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  bool posting_ = false;
  bool delivering_ = false;
  std::uint32_t peer_token_;
  Destination frames_to_;
  SendBuffer* claimed_ = nullptr;
  verbs::SendList<SendBuffer> unposted_;
  unsigned buffers_held_ = 0;
  unsigned frames_in_flight_ = 0;
  std::shared_ptr<LaneShared> shared_;

  unsigned expected_frames_ = 0;
  Gid peer_;
  AddressHandle handle_;
  Lease handle_lease_;

  /// After receiver-not-ready, one frame goes again at `retry_at_`, and the rest once one succeeds.
  unsigned retries_ = 0;
  Deadline retry_at_ = no_deadline;

  bool writes_by_nic_;
  Lease rdma_qp_lease_;
  QueueAddress peer_rdma_qp_{};
  std::unique_ptr<Copying> copying_;  ///< made on first use
  List<CopyRequest> waiting_copies_;
  List<CopyRequest> to_read_back_;  ///< they wait for the other writes of their batch
  unsigned copies_in_flight_ = 0;
  /// A copy that the peer refused. That is final only if its RDMA queue pair is still the same.
  std::optional<std::pair<CopyOrder, VendorError>> refusal_;
  unsigned refusals_in_a_row_ = 0;
  /// The ranges that the peer may have this lane read into, by lkey.
  std::unordered_map<std::uint32_t, std::pair<std::uint64_t, std::uint64_t>> writable_;

  Stage stage_ = Stage::open;
  std::optional<Error> reason_;
  Fin fin_{};
  unsigned batch_at_fault_ = 0;
  std::optional<Deadline> close_deadline_;
  bool fin_sent_ = false;
  bool writes_may_land_ = false;
  bool peer_is_quiet_ = false;
};

}  // namespace railyard::efa
