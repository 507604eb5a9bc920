#include "scheduler.hpp"

#include <algorithm>
#include <thread>

namespace cuda_stand_in {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::uint64_t fewest_queries = 2;
constexpr std::uint64_t most_queries = 8;
constexpr auto longest_delay = 2ms;
constexpr auto longest_wait = 120s;

}  // namespace

Mark Scheduler::add(const std::shared_ptr<Stream>& stream, Work work) {
  if (std::ranges::count(busy_, stream) == 0) {
    busy_.push_back(stream);
  }
  const std::uint64_t delay = std::uniform_int_distribution(fewest_queries, most_queries)(chance_);
  stream->queue.push_back(
      {std::move(work), ++last_number_, queries_ + delay, Clock::now() + longest_delay});
  return {stream, last_number_};
}

void Scheduler::on_query() {
  ++queries_;
  for (const auto& stream : busy_) {
    advance(*stream, 0);
  }
  busy_.remove_if([](const auto& stream) { return stream->queue.empty(); });
}

void Scheduler::wait(const Mark& mark) {
  const auto deadline = Clock::now() + longest_wait;
  for (std::uint64_t round = 0; !mark.passed(); ++round) {
    if (round > most_queries) {
      mutex_.unlock();
      std::this_thread::sleep_for(100us);
      mutex_.lock();
    }
    if (round > 0) {
      on_query();
    }
    advance(*mark.stream, mark.number);
    if (Clock::now() > deadline) {
      die("a call has waited two minutes for a stream that is held back");
    }
  }
}

void Scheduler::wait(const Context& context) {
  const std::uint64_t last = last_number_;
  for (const auto& stream : std::list(busy_)) {
    if (stream->context == &context) {
      wait({stream, last});
    }
  }
}

void Scheduler::wait_for_kernels(const Context& context) {
  std::list<Mark> ends;
  for (const auto& stream : busy_) {
    for (const Stream::Entry& entry : stream->queue) {
      if (stream->context == &context && entry.work.is_kernel) {
        ends.push_back({stream, entry.number});
      }
    }
  }
  ++calls_behind_kernels_;
  for (const Mark& end : ends) {
    wait(end);
  }
  --calls_behind_kernels_;
}

void Scheduler::settle() {
  for (const auto& stream : busy_) {
    if (stream->kind == Stream::Kind::legacy) {
      advance(*stream, last_number_);
    }
  }
}

void Scheduler::drop(const Context& context) {
  for (const auto& stream : busy_) {
    if (stream->context == &context) {
      stream->queue.clear();
    }
  }
}

void Scheduler::advance(Stream& stream, std::uint64_t hurry_up_to) {
  const auto now = Clock::now();
  while (!stream.queue.empty()) {
    const auto& [work, number, due_query, due_time] = stream.queue.front();
    const bool due = number <= hurry_up_to || queries_ >= due_query || now >= due_time;
    if (!due || behind_another(stream) || (work.may_run && !work.may_run())) {
      return;
    }
    if (work.run) {
      work.run();
    }
    stream.queue.pop_front();
  }
}

// A context's legacy stream and its blocking streams wait for each other's earlier work.
bool Scheduler::behind_another(const Stream& stream) const {
  return stream.kind != Stream::Kind::non_blocking &&
         std::ranges::any_of(busy_, [&](const auto& other) {
           return other->context == stream.context && other->kind != stream.kind &&
                  other->kind != Stream::Kind::non_blocking &&
                  !Mark{other, stream.queue.front().number}.passed();
         });
}

}  // namespace cuda_stand_in
