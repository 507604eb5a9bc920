#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "ib_pmd/lane.hpp"
#include "pmd/port.hpp"

namespace railyard::ib {

/// One completion queue and one shared receive queue, and the lanes on them.
///
/// The port learns of a queue pair before it can receive, and holds it until it is drained, whether
/// or not its lane is ever attached. So no completion names a stranger or a reused number.
class Port final : public pmd::Port {
 public:
  static Result<std::shared_ptr<Port>> create(std::shared_ptr<Queues> queues);
  explicit Port(std::shared_ptr<Queues> queues);
  ~Port() override;

  pmd::Lane& attach(std::unique_ptr<pmd::Lane> lane, pmd::LaneUser& user) override;
  std::size_t poll(Deadline now) override;
  [[nodiscard]] int fd() const override { return queues_->epoll.get(); }
  bool prepare_wait() override;

  // For the slow path.

  [[nodiscard]] const std::shared_ptr<Queues>& queues() const { return queues_; }
  void enrol(std::shared_ptr<Link> link);

 private:
  enum class Stage : std::uint8_t {
    unattached,       ///< its frames are kept
    running,          ///< also without a lane, if that was abandoned
    ending_receives,  ///< stopped; the device may still complete a receive
    awaiting_marker,  ///< every other completion comes before the marker's
    drained,
  };

  struct Member : ListHook<> {
    Stage stage = Stage::unattached;
    std::unique_ptr<Lane> lane;
    std::shared_ptr<Link> link;
    ibv_wc_status failure = IBV_WC_SUCCESS;
    Deadline stage_ends{};
    std::uint64_t last_turn = 0;  ///< that of the buffer of its latest frame
  };

  void fetch_completions();
  Member* member_of(std::uint32_t pair_number);
  void handle(const ibv_wc& completion);
  void handle_unusual(const ibv_wc& completion, Member* member);

  void adopt_newcomers();
  std::size_t review(Deadline now);
  std::size_t drain(Deadline now, bool queue_is_empty);
  void reclaim_buffers();

  std::shared_ptr<Queues> queues_;
  SendPool send_pool_;
  ReceivePool receive_pool_;
  std::array<ibv_wc, 32> completions_{};
  unsigned fetched_ = 0;
  bool may_have_lost_buffers_ = false;

  /// By queue pair number.
  std::unordered_map<std::uint32_t, Member> members_;
  List<Member> draining_;
  /// Frames of lanes that are not attached yet.
  std::vector<ibv_wc> kept_;

  std::mutex newcomers_mutex_;
  std::vector<std::shared_ptr<Link>> newcomers_;
};

}  // namespace railyard::ib
