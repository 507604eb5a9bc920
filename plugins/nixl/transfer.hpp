#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "memory_table.hpp"
#include "peer.hpp"

namespace railyard::nixl_plugin {

enum class Direction : std::uint8_t { read, write };

/// A prepared read or write, which can be posted again once it has ended. Any thread may use it.
///
/// It runs as a series of operations: its pages, in as few puts or gets as may be, and then a
/// notification that is too long to go with them. A write that fails ends only when its bytes have
/// stopped landing, or its peer is lost.
class Transfer {
 public:
  Transfer(std::shared_ptr<Peer> peer, Direction direction, PairedLists lists);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  /// Aborts it.
  ~Transfer();

  /// Starts it, and does not block. After a failure, nothing is in flight.
  Status post(std::optional<std::string_view> notification);
  /// Says "try again" while it is in flight, and then how it ended.
  [[nodiscard]] Status status() const;
  /// Gives the `status`. A caller that spins on this yields its CPU, which a worker may need.
  [[nodiscard]] Status check();
  /// Stops it, and waits until it will write no further byte on either side. This fails only if the
  /// peer of a write is lost before it has confirmed that.
  Status abort();

 private:
  // The caller of these holds the mutex.
  Result<OperationId> submit_next();
  Status start_next();
  void on_operation_done(const Status& status);
  void await_late_writes();
  void end();

  const std::shared_ptr<Peer> peer_;
  const Direction direction_;
  const PairedLists lists_;
  std::vector<PageIndex> indices_;
  std::atomic<Deadline> checked_at_{};

  mutable std::mutex mutex_;
  std::condition_variable ended_;
  Session session_;
  OperationId operation_ = OperationId::none;
  std::size_t started_pages_ = 0;
  std::string notification_;
  bool owes_notification_ = false;
  bool in_flight_ = false;
  bool aborted_ = false;
  Status result_;
  Status stopped_;  ///< a failure if bytes may still land at the peer
};

}  // namespace railyard::nixl_plugin
