#pragma once

#include <map>
#include <optional>
#include <string>

#include <fmt/core.h>

#include <railyard/function.hpp>

#include "base/immovable.hpp"
#include "sim/coverage.hpp"
#include "sim/random.hpp"

namespace railyard::sim {

using namespace std::chrono_literals;

/// What every part of one run shares: chance, virtual time, the trace and the verdict.
class World : Immovable {
 public:
  static constexpr Deadline epoch{1000h};

  World(std::uint64_t seed, bool tracing, Coverage& coverage)
      : random(seed), tracing_(tracing), coverage_(coverage) {}

  [[nodiscard]] Deadline now() const { return now_; }
  void advance_to(Deadline time) { now_ = std::max(now_, time); }

  /// Events for the same time run in the order in which they were made.
  void at(Deadline time, Function<void()> event) { events_.emplace(time, std::move(event)); }
  void after(Duration wait, Function<void()> event) { at(now_ + wait, std::move(event)); }
  [[nodiscard]] Deadline next_event() const {
    return events_.empty() ? no_deadline : events_.begin()->first;
  }
  void run_event() { events_.extract(events_.begin()).mapped()(); }
  void drop_events() { events_.clear(); }

  void count(Seen what, std::uint64_t times = 1) {
    coverage_.add(what, times);
    of_this_run_.add(what, times);
  }
  [[nodiscard]] bool has_seen(Seen what) const {
    return of_this_run_.counts[static_cast<std::size_t>(what)] != 0;
  }
  /// Two runs with the same fingerprint did the same things at the same times.
  void record(std::uint64_t fact) {
    fingerprint_ = Random::mix(fingerprint_ + fact) +
                   static_cast<std::uint64_t>(now_.time_since_epoch().count());
  }
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

  [[nodiscard]] bool tracing() const { return tracing_; }
  template <class... Args>
  void trace(fmt::format_string<const Args&...> format, const Args&... args) const {
    if (tracing_) [[unlikely]] {
      print(format, fmt::make_format_args(args...));
    }
  }

  /// Only the first broken promise is kept, since the rest may follow from it.
  template <class... Args>
  void require(bool kept, fmt::format_string<const Args&...> format, const Args&... args) {
    if (!kept && !broken_) [[unlikely]] {
      broken_ = fmt::vformat(format, fmt::make_format_args(args...));
      trace("BROKEN: {}", *broken_);
    }
  }
  [[nodiscard]] const std::optional<std::string>& broken() const { return broken_; }

  Random random;

 private:
  [[gnu::noinline]] void print(fmt::string_view format, fmt::format_args args) const {
    fmt::print("{:12.3f} ms  {}\n", std::chrono::duration<double, std::milli>(now_ - epoch).count(),
               fmt::vformat(format, args));
  }

  Deadline now_ = epoch;
  std::multimap<Deadline, Function<void()>> events_;
  std::uint64_t fingerprint_ = 0;
  std::optional<std::string> broken_;
  bool tracing_;
  Coverage& coverage_;
  Coverage of_this_run_;
};

}  // namespace railyard::sim
