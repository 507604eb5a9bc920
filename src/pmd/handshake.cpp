#include "pmd/handshake.hpp"

#include "base/backoff.hpp"
#include "base/random.hpp"

namespace railyard::pmd {

void repeat(EventLoop& loop, Subscription& timer, Duration first_wait,
            const std::function<void()>& resend, unsigned repeats) {
  constexpr Duration longest_wait = std::chrono::milliseconds(500);
  const Duration wait = backoff(repeats, first_wait, longest_wait, random_value<std::uint64_t>());
  timer = loop.after(wait, [&loop, &timer, first_wait, resend, repeats] {
    repeat(loop, timer, first_wait, resend, repeats + 1);
    resend();  // This comes last, since it may destroy the timer.
  });
}

Request::Request(EventLoop& loop, std::shared_ptr<Port> port, const Route& route, Bytes ticket,
                 Function<void(Result<Connection>)> on_done)
    : loop_(loop),
      port_(std::move(port)),
      route_(route),
      ticket_(ticket.begin(), ticket.end()),
      on_done_(std::move(on_done)) {}

bool Request::has_reached_host() const {
  return !carriers_.empty() && carriers_.front()->has_reached_host();
}

void Request::after(Duration wait, Step step) {
  waiting_ = loop_.after(wait, [this, step = std::move(step)] { run(step); });
}

void Request::when_readable(const Fd& socket, Step step) {
  waiting_ = loop_.watch(socket.get(), EPOLLIN,
                         [this, step = std::move(step)](std::uint32_t) { run(step); });
}

void Request::repeat(Duration first_wait, Step step) {
  pmd::repeat(loop_, waiting_, first_wait, [this, step = std::move(step)] { run(step); });
}

void Request::run(const Step& step) {
  if (const Status status = step(); !status) {
    finish(status.error());
  }
}

void Request::fail_later(const Status& status) {
  if (!status) {
    after({}, [status] { return status; });
  }
}

void Request::finish(MadeLane lane, Bytes ticket) {
  waiting_.reset();
  const auto failed_with = [&lane](Errc code) { return !lane && lane.error().code() == code; };
  if (failed_with(Errc::unreachable) && carriers_.size() > 1) {
    earlier_failure_ = lane.error();
    carriers_.pop_front();
    fail_later(carriers_.front()->start());
    return;
  }
  // After an earlier carrier, only a new reason is worth giving. That may have used up the ticket.
  if (earlier_failure_ && (failed_with(Errc::unreachable) || failed_with(Errc::auth_failed))) {
    lane = *earlier_failure_;
  }
  auto result =
      lane ? Result<Connection>({std::move(*lane), {ticket.begin(), ticket.end()}}) : lane.error();
  unlink();
  carriers_.clear();
  port_.reset();
  std::exchange(on_done_, {})(std::move(result));  // The callback may destroy this request.
}

Handshakes::~Handshakes() {
  while (Request* const request = requests_.pop_front()) {
    request->fail_later(Error(Errc::unreachable, "this node's rail has been removed"));
    request->carriers_.clear();
  }
}

std::unique_ptr<Attempt> Handshakes::connect(std::shared_ptr<Port> port, const Route& route,
                                             Bytes ticket,
                                             Function<void(Result<Connection>)> on_done,
                                             const Function<Status(Request&)>& add_carriers) {
  auto request =
      std::make_unique<Request>(context_.loop, std::move(port), route, ticket, std::move(on_done));
  requests_.push_back(*request);
  const Status added = add_carriers(*request);
  request->fail_later(added ? request->carriers_.front()->start() : added);
  return request;
}

Status Handshakes::accept(Bytes ticket, const Function<MadeLane(const Admission&)>& answer) {
  const auto admission = admit(ticket);
  if (!admission) {
    return admission.error();
  }
  MadeLane lane = answer(*admission);
  if (!lane) {
    return admission->refusal_for(lane.error());
  }
  admission->on_lane(std::move(*lane));
  return {};
}

Result<Admission> Handshakes::admit(Bytes ticket) {
  const std::string key(as_text(ticket));
  Admission* const kept = kept_.find(key);
  auto admission = kept != nullptr ? std::move(*kept) : context_.admit(rail_, ticket);
  kept_.erase(key);
  return admission;
}

void Handshakes::keep(Bytes ticket, Admission admission) {
  kept_.add(std::string(as_text(ticket)), std::move(admission));
}

}  // namespace railyard::pmd
