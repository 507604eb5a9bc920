#pragma once

#include <deque>
#include <random>

#include "base/codec.hpp"
#include "lcore/poll_loop.hpp"
#include "stream/binding.hpp"

namespace railyard {

/// Stands between a session and a lane during `railyard fault`, and drops or delays the frames that
/// leave. It has no tails and no one-sided copies, so that every byte passes through it.
class FaultyLane final : public pmd::Lane {
 public:
  FaultyLane(pmd::Lane& lane, const Fault& fault, PollLoop& loop, std::uint32_t seed,
             Counter& dropped);

  std::byte* make_room(std::size_t size) override;
  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override { lane_.flush(); }
  void close() override { lane_.close(); }

 private:
  struct Delayed {
    Deadline due;
    Buffer frame;
  };

  void release();

  pmd::Lane& lane_;
  Duration delay_;
  PollLoop& loop_;
  std::minstd_rand random_;
  std::bernoulli_distribution drops_;
  Counter& dropped_;
  Buffer claimed_;
  std::deque<Delayed> delayed_;
  std::size_t delayed_bytes_ = 0;
  Timer timer_ = Timer::calling<&FaultyLane::release>(this);
};

}  // namespace railyard
