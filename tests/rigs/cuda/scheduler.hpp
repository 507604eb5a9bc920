// Streams, and when their work is done. Nothing moves unless the program asks or waits.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <random>

#include "api.hpp"

namespace cuda_stand_in {

struct Context;

struct Work {
  std::function<bool()> may_run{};
  std::function<void()> run{};
  /// Whether it stands for a kernel, which runs for as long as the program likes.
  bool is_kernel = false;
};

struct Stream {
  enum class Kind : std::uint8_t { legacy, blocking, non_blocking };
  struct Entry {
    Work work;
    std::uint64_t number;
    std::uint64_t due_query;
    std::chrono::steady_clock::time_point due_time;
  };

  Context* context;
  Kind kind;
  std::deque<Entry> queue{};
};

/// A point in a stream.
struct Mark {
  [[nodiscard]] bool passed() const {
    return !stream || stream->queue.empty() || stream->queue.front().number > number;
  }

  std::shared_ptr<Stream> stream;
  std::uint64_t number = 0;
};

class Scheduler {
 public:
  /// Callers hold the mutex. It is let go while they wait.
  Scheduler(std::mutex& mutex, std::minstd_rand& chance) : mutex_(mutex), chance_(chance) {}

  Mark add(const std::shared_ptr<Stream>& stream, Work work);
  /// Does the work that is due.
  void on_query();
  /// Hurries this stream alone, unless it depends on others.
  void wait(const Mark& mark);
  void wait(const Context& context);
  /// For the calls that change the context's mappings.
  void wait_for_kernels(const Context& context);
  [[nodiscard]] std::uint64_t calls_behind_kernels() const { return calls_behind_kernels_; }
  /// Does what legacy streams are free to do. For calls that take far longer than a copy.
  void settle();
  /// The work of a context that has failed is never done.
  void drop(const Context& context);

 private:
  void advance(Stream& stream, std::uint64_t hurry_up_to);
  [[nodiscard]] bool behind_another(const Stream& stream) const;

  std::mutex& mutex_;
  std::minstd_rand& chance_;
  std::list<std::shared_ptr<Stream>> busy_;
  std::uint64_t last_number_ = 0;
  std::uint64_t queries_ = 0;
  std::uint64_t calls_behind_kernels_ = 0;
};

}  // namespace cuda_stand_in
