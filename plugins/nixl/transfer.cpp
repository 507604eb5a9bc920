#include "transfer.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

namespace railyard::nixl_plugin {
namespace {

// The most that one put or get takes.
constexpr std::size_t most_pages = std::size_t{1} << 20U;
// A caller that checks less often than this has other work, which a yield would only delay.
constexpr Duration spin_interval = std::chrono::microseconds(100);

}  // namespace

Transfer::Transfer(std::shared_ptr<Peer> peer, Direction direction, PairedLists lists)
    : peer_(std::move(peer)),
      direction_(direction),
      lists_(std::move(lists)),
      indices_(lists_.local.size()) {
  std::iota(indices_.begin(), indices_.end(), PageIndex{0});
}

Transfer::~Transfer() { std::ignore = abort(); }

Status Transfer::post(std::optional<std::string_view> notification) {
  const std::lock_guard lock(mutex_);
  if (in_flight_) {
    return Error(Errc::in_use, "the transfer is in flight; post it again once it has ended");
  }
  auto session = peer_->session();
  if (!session) {
    return result_ = session.error();
  }
  session_ = std::move(*session);
  started_pages_ = 0;
  notification_ = notification.value_or("");
  owes_notification_ = notification.has_value();
  aborted_ = false;
  stopped_ = {};
  result_ = start_next();
  in_flight_ = result_.has_value();
  return result_;
}

Status Transfer::status() const {
  const std::lock_guard lock(mutex_);
  return in_flight_ ? Error(Errc::try_again) : result_;
}

Status Transfer::check() {
  Status current = status();
  if (current.try_again()) {
    if (Clock::now() - checked_at_.load(std::memory_order_relaxed) < spin_interval) {
      std::this_thread::yield();
    }
    checked_at_.store(Clock::now(), std::memory_order_relaxed);
  }
  return current;
}

Status Transfer::abort() {
  std::unique_lock lock(mutex_);
  if (!in_flight_) {
    return {};
  }
  aborted_ = true;
  session_.cancel(operation_);
  ended_.wait(lock, [this] { return !in_flight_; });
  return stopped_;
}

Result<OperationId> Transfer::submit_next() {
  Completion on_done = [this](const Status& status) {
    const std::lock_guard lock(mutex_);
    on_operation_done(status);
  };
  const auto rest = std::span(indices_).subspan(started_pages_);
  if (rest.empty() && std::exchange(owes_notification_, false)) {
    return session_.send(notification_handler, as_bytes(notification_),
                         {.on_done = std::move(on_done), .on_host = true});
  }
  const auto part = rest.first(std::min(rest.size(), most_pages));
  started_pages_ += part.size();
  TransferOptions options{.on_done = std::move(on_done)};
  if (part.size() == rest.size() && notification_.size() <= small_message_size &&
      std::exchange(owes_notification_, false)) {
    options.notify = {notification_handler, as_bytes(notification_)};
  }
  const PagePairs pages{&lists_.local, part, &lists_.remote, part};
  return direction_ == Direction::write ? session_.put(pages, std::move(options))
                                        : session_.get(pages, std::move(options));
}

Status Transfer::start_next() {
  const auto submitted = submit_next();
  operation_ = submitted.value_or(OperationId::none);
  return submitted ? Status() : without_try_again(submitted.error());
}

void Transfer::on_operation_done(const Status& status) {
  operation_ = OperationId::none;
  result_ = status;
  if (result_ && (started_pages_ != indices_.size() || owes_notification_)) {
    result_ = aborted_ ? Error(Errc::cancelled) : start_next();
    if (result_) {
      return;
    }
  }
  if (!result_ && direction_ == Direction::write && result_.error().outcome() == Outcome::unknown) {
    await_late_writes();
  } else {
    end();
  }
}

/// A put waits until the failed ones before it can write no more, even if it is empty.
void Transfer::await_late_writes() {
  const auto on_done = [this](const Status& status) {
    const std::lock_guard lock(mutex_);
    stopped_ = status;
    end();
  };
  if (const auto submitted = session_.put(std::span<const Range>(), {.on_done = on_done});
      !submitted) {
    stopped_ = without_try_again(submitted.error());
    end();
  }
}

void Transfer::end() {
  in_flight_ = false;
  ended_.notify_all();
}

}  // namespace railyard::nixl_plugin
