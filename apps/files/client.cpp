#include "files/client.hpp"

#include <poll.h>

#include <algorithm>
#include <deque>

#include "files/copy_end.hpp"

namespace railyard::files {
namespace {

/// Batches on their way from one disk to the other.
constexpr std::size_t batches_in_flight = 16;
static_assert(batches_in_flight <= max_requests);
constexpr int longest_sleep_ms = 100;

/// The reply to a call, once it has come. The call shares it, and may outlive the copy.
class Reply {
 public:
  void set(Result<Packet> packet) {
    packet_ = std::move(packet);
    ready_.store(true, std::memory_order_release);
  }
  [[nodiscard]] bool ready() const { return ready_.load(std::memory_order_acquire); }
  [[nodiscard]] bool failed() const { return ready() && !packet_; }
  Result<Packet> take() { return std::exchange(packet_, Packet()); }

 private:
  Result<Packet> packet_;
  std::atomic<bool> ready_ = false;
};

using Pending = std::shared_ptr<Reply>;

/// Cuts a range of each file of a page into batches.
class ExtentBatcher {
 public:
  struct Range {
    std::uint32_t entry;
    std::uint64_t begin;
    std::uint64_t end;
  };

  explicit ExtentBatcher(std::deque<Range> ranges) : ranges_(std::move(ranges)) {}

  [[nodiscard]] bool done() const { return ranges_.empty(); }
  /// An empty range gives an empty extent.
  Extents next() {
    Extents extents;
    for (std::uint64_t room = max_batch_size; !done() && extents.size() < max_batch_extents;) {
      Range& range = ranges_.front();
      // Only whole batches are cut off, so that writes stay aligned to pages.
      const std::uint64_t size = std::min<std::uint64_t>(range.end - range.begin, max_batch_size);
      if (size > room) {
        break;
      }
      extents.push_back({range.entry, static_cast<std::uint32_t>(size), range.begin});
      room -= size;
      range.begin += size;
      if (range.begin == range.end) {
        ranges_.pop_front();
      }
    }
    return extents;
  }
  void drop(std::uint32_t entry) {
    if (!done() && ranges_.front().entry == entry) {
      ranges_.pop_front();
    }
  }

 private:
  std::deque<Range> ranges_;
};

/// Passes what the source says on to the sink, a page of the listing at a time. It never touches a
/// disk itself, and leaves data sealed.
class Copier : Immovable {
 public:
  Copier(const Worker& worker, const Session& session, const Job& job)
      : worker_(worker), session_(session), job_(job) {}

  Result<Progress> run() {
    Status status = check_peer();
    status = status ? begin() : status;
    for (bool more = true; status && more;) {
      status = next_page();
      more = !page_.empty();
      status = status && more ? compare() : status;
      status = status && more ? send() : status;
    }
    if (status) {
      progress_.phase = Phase::syncing;
      const auto finished = body_of(call(job_.destination, handler::finish, seal({})));
      status = finished ? Status() : finished.error();
    }
    return status ? Result<Progress>(progress_) : status.error();
  }

 private:
  struct Batch {
    Extents extents;
    Pending from_source;
    Pending from_sink{};
  };

  Status check_peer() {
    const auto pending = std::make_shared<Reply>();
    const auto asked = apps::check_daemon(session_, no_deadline, [pending](const Status& checked) {
      pending->set(checked ? Result<Packet>(seal({})) : checked.error());
    });
    const auto answer = asked ? body_of(pending) : asked.error();
    return answer ? Status() : answer.error();
  }

  /// Both at once, so that a wrong destination is not found only after a long scan.
  Status begin() {
    const Pending source = call(job_.source, handler::begin, seal(encode(job_.source)));
    const Pending sink = call(job_.destination, handler::begin, seal(encode(job_.destination)));
    const Status waited = wait(
        [&] { return source->failed() || sink->failed() || (source->ready() && sink->ready()); });
    const auto begun = waited ? body_of(source->failed() ? source : sink) : waited.error();
    const auto totals = begun ? body_of(source) : begun;
    if (!totals) {
      return totals.error();
    }
    Decoder decoder(*totals);
    progress_.totals = decoder.get<Totals>();
    return decoder.ok() ? Status() : apps::malformed("reply to the request to begin");
  }

  Status next_page() {
    const auto listed = body_of(call(job_.source, handler::list, seal({})));
    auto page = listed ? decode_page(*listed) : listed.error();
    if (!page) {
      return page.error();
    }
    page_ = std::move(*page);
    if (page_.empty()) {
      return {};
    }
    const auto held = body_of(call(job_.destination, handler::offer, seal(*listed)));
    if (!held) {
      return held.error();
    }
    Decoder decoder(*held);
    held_.clear();
    for (const Entry& entry : page_) {
      held_.push_back(std::min(decoder.get<std::uint64_t>(), entry.size));
      if (entry.kind == Kind::left_out) {
        ++progress_.left_out;
        job_.on_left_out(entry);
      }
    }
    return decoder.ok() ? Status() : apps::malformed("reply to the listing");
  }

  /// Finds how much of what the sink holds is what the source has now.
  Status compare() {
    kept_.assign(page_.size(), 0);
    std::deque<ExtentBatcher::Range> ranges;
    for (std::uint32_t entry = 0; entry < page_.size(); ++entry) {
      if (held_[entry] > 0) {
        ranges.push_back({entry, 0, held_[entry]});
        progress_.phase = Phase::comparing;
      }
    }
    ExtentBatcher batcher(std::move(ranges));
    for (std::deque<Batch> batches; !batcher.done() || !batches.empty(); batches.pop_front()) {
      while (!batcher.done() && batches.size() < batches_in_flight) {
        Extents extents = batcher.next();
        const Packet request = seal(encode(extents));
        batches.push_back({std::move(extents), call(job_.source, handler::digest, request),
                           call(job_.destination, handler::digest, request)});
      }
      if (auto compared = compare_batch(batches.front(), batcher); !compared) {
        return compared;
      }
    }
    return {};
  }

  Status compare_batch(const Batch& batch, ExtentBatcher& batcher) {
    const auto ours = body_of(batch.from_source);
    const auto theirs = ours ? body_of(batch.from_sink) : ours;
    if (!theirs) {
      return theirs.error();
    }
    Decoder source(*ours);
    Decoder sink(*theirs);
    for (const Extent& extent : batch.extents) {
      std::uint64_t& kept = kept_[extent.entry];
      if (source.get<Checksum>() == sink.get<Checksum>() && extent.offset == kept) {
        kept += extent.size;
        progress_.kept_bytes += extent.size;
      } else {
        batcher.drop(extent.entry);
        if (held_[extent.entry] == page_[extent.entry].size) {  // whole or not at all
          progress_.kept_bytes -= std::exchange(kept, 0);
        }
      }
    }
    return source.ok() && sink.ok() ? Status() : apps::malformed("list of checksums");
  }

  Status send() {
    progress_.phase = Phase::sending;
    std::deque<ExtentBatcher::Range> ranges;
    for (std::uint32_t entry = 0; entry < page_.size(); ++entry) {
      if (page_[entry].kind == Kind::file) {
        ranges.push_back({entry, kept_[entry], page_[entry].size});
      }
    }
    ExtentBatcher batcher(std::move(ranges));
    std::deque<Batch> reading;
    std::deque<Batch> writing;
    const auto is_read = [&] { return !reading.empty() && reading.front().from_source->ready(); };
    const auto is_written = [&] { return !writing.empty() && writing.front().from_sink->ready(); };
    Status status;
    while (status && !(batcher.done() && reading.empty() && writing.empty())) {
      if (is_written()) {
        status = count_written(writing.front());
        writing.pop_front();
      } else if (is_read()) {
        status = pass_on(writing.emplace_back(std::move(reading.front())));
        reading.pop_front();
      } else if (!batcher.done() && reading.size() + writing.size() < batches_in_flight) {
        Batch& batch = reading.emplace_back(Batch{batcher.next(), {}});
        batch.from_source = call(job_.source, handler::read, seal(encode(batch.extents)));
      } else {
        status = wait([&] { return is_read() || is_written(); });
      }
    }
    return status;
  }

  Status pass_on(Batch& batch) {
    const auto data = batch.from_source->take();
    if (!data) {
      return data.error();
    }
    batch.from_sink = call(job_.destination, handler::write, *data);
    return {};
  }

  Status count_written(const Batch& batch) {
    if (const auto written = body_of(batch.from_sink); !written) {
      return written.error();
    }
    for (const Extent& extent : batch.extents) {
      progress_.sent_bytes += extent.size;
      progress_.files += extent.offset + extent.size == page_[extent.entry].size ? 1U : 0U;
    }
    return {};
  }

  Pending call(const Begin& end, HandlerId handler, const Packet& request) {
    auto pending = std::make_shared<Reply>();
    if (end.export_name.empty()) {
      own_end_.call(handler, request, [this, pending](Result<Packet> reply) {
        pending->set(std::move(reply));
        (void)worker_.post([] {});  // to wake it, and one with a full mailbox is awake
      });
      return pending;
    }
    const auto on_reply = [pending, owner = request.owner](const Result<Message>& reply) {
      pending->set(reply ? retain(*reply) : reply.error());
    };
    Result<OperationId> accepted = OperationId::none;
    const Status waited = wait([&] {
      accepted = session_.call(handler, request.bytes, on_reply);
      return !accepted.try_again();
    });
    if (!waited || !accepted) {
      pending->set(waited ? accepted.error() : waited.error());
    }
    return pending;
  }

  /// Waits for a reply that is for the client itself.
  Result<Buffer> body_of(const Pending& pending) {
    const Status waited = wait([&] { return pending->ready(); });
    const auto packet = waited ? pending->take() : waited.error();
    const auto body = packet ? unseal(packet->bytes) : packet.error();
    return body ? Result<Buffer>(Buffer(body->begin(), body->end())) : body.error();
  }

  /// Sleeps rather than spins: a batch takes long, and the disk's thread may need the CPU.
  template <class Condition>
  Status wait(Condition is_met) {
    for (bool idle = false;; idle = worker_.poll() == 0) {
      if (Status status = job_.on_progress(progress_); !status || is_met()) {
        return status;
      }
      if (idle && worker_.prepare_wait()) {
        pollfd wanted{.fd = worker_.fd(), .events = POLLIN, .revents = 0};
        ::poll(&wanted, 1, longest_sleep_ms);
      }
    }
  }

  const Worker& worker_;
  const Session& session_;
  const Job& job_;
  Progress progress_;
  Page page_;
  // For each entry of the page: the bytes that the sink has, and those of them that are right.
  std::vector<std::uint64_t> held_;
  std::vector<std::uint64_t> kept_;
  CopyEnd own_end_{[](const Begin&) { return Location(); }};
};

}  // namespace

Result<Progress> copy(const Worker& worker, const Session& session, const Job& job) {
  auto outcome = Copier(worker, session, job).run();
  if (!outcome) {
    session.close(Clock::now());
  }
  return outcome;
}

}  // namespace railyard::files
