#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/fd.hpp"
#include "efa_pmd/handles.hpp"

namespace railyard::efa {

/// News of one lane, for its worker.
struct Notice {
  enum class Kind : std::uint8_t {
    born,  ///< frames may come before it is attached
    gone,
    handle,
    handle_recalled,
    door,  ///< the peer holds a handle for this device, and copies go to `door`
    door_recalled,
    ended,
  };

  std::uint32_t token = 0;
  Kind kind{};
  Handle handle{};
  QueueAddress door{};
  std::optional<Error> reason{};
  Farewell farewell{};
};

/// How other threads reach a port, and the descriptor on which its worker sleeps.
class Mailroom : Immovable {
 public:
  static Result<std::shared_ptr<Mailroom>> create();

  void post(Notice notice);
  /// Makes `fd` readable whenever `watched` is. A negative one is ignored.
  Status watch(int watched) const;
  void forget(int watched) const;

  // For the worker.

  [[nodiscard]] bool has_mail() const { return has_mail_.load(std::memory_order_relaxed); }
  std::vector<Notice> take();
  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// Makes `fd` unreadable until there is more mail, or `wait` has passed. Look for mail after it.
  void prepare_wait(std::optional<Duration> wait);

 private:
  std::atomic<bool> has_mail_ = false;
  std::mutex mutex_;
  std::vector<Notice> notices_;
  Fd bell_;
  Fd alarm_;
  bool alarm_is_set_ = false;
  Fd epoll_;
};

}  // namespace railyard::efa
