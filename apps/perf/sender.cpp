#include "perf/sender.hpp"

#include <algorithm>

#include "perf/protocol.hpp"

namespace railyard::perf {

Sender::Sender(const Plan& plan, Session session, HandlerId handler, Memory memory,
               Checker& fetched)
    : plan_(plan),
      session_(std::move(session)),
      handler_(handler),
      memory_(std::move(memory)),
      fetched_(fetched),
      pages_(plan.pages),
      ranges_(plan.pages),
      slot_owners_(plan.slots()) {
  point_at(0);
  for (std::size_t index = 0; index < plan_.burst; ++index) {
    const std::size_t offset = plan_.local_offset(index % plan_.slots(), 0);
    burst_.push_back({handler_, memory_.at(offset, plan_.size)});
  }
}

void Sender::issue(std::uint64_t total) {
  const Bytes payload = pages_.front();
  if (plan_.plain_puts()) {
    issue_each(total, [this, &range = ranges_.front()](auto) { return session_.put(range); });
  } else if (!plan_.plain_sends()) {
    issue_tracked(total);
    return;
  } else if (plan_.burst > 1) {
    issue_bursts(total);
  } else if (plan_.verify) {
    issue_each(total, [this, payload](std::uint64_t number) {
      accepted(memory_.fill(0, number));
      return session_.send(handler_, payload);
    });
  } else {
    issue_each(total, [this, to = handler_, payload](auto) { return session_.send(to, payload); });
  }
  completed_ = issued_;
}

template <class T>
bool Sender::accepted(const Result<T>& result) {
  if (result.failed() && status_) [[unlikely]] {
    status_ = result.error();
  }
  return result.has_value();
}

template <class Submit>
void Sender::issue_each(std::uint64_t total, Submit submit_one) {
  // A local count saves a store for each operation, and stores are what limits a small send.
  std::uint64_t issued = issued_;
  while (issued < total && accepted(submit_one(issued + 1))) {
    ++issued;
  }
  issued_ = issued;
}

void Sender::issue_bursts(std::uint64_t total) {
  while (issued_ < total) {
    const std::size_t count = std::min(burst_.size(), total - issued_);
    for (std::size_t slot = 0; plan_.verify && slot < count; ++slot) {
      accepted(memory_.fill(slot, issued_ + 1 + slot));
    }
    const Result<std::size_t> taken = session_.send_burst(std::span(burst_).first(count));
    if (!accepted(taken)) [[unlikely]] {
      return;
    }
    issued_ += *taken;
  }
}

void Sender::issue_tracked(std::uint64_t total) {
  total = std::min(total, completed_ + plan_.depth);
  if (plan_.op == Op::call && !plan_.verify) {
    issue_each(total, [this, to = handler_, request = pages_.front()](auto) {
      return session_.call(to, request, [this](const Result<Message>& reply) {
        ++completed_;
        accepted(reply);
      });
    });
    return;
  }
  for (; issued_ < total; ++issued_) {
    const std::uint64_t number = issued_ + 1;
    if ((plan_.verify && !claim_slot(number)) ||
        !accepted(plan_.test == Test::pages ? submit_timed(number) : submit(number))) {
      return;
    }
  }
}

bool Sender::claim_slot(std::uint64_t number) {
  const std::size_t slot = number % slot_owners_.size();
  if (slot_owners_[slot] == 0) {
    slot_owners_[slot] = number;
    point_at(slot);
    if (plan_.op != Op::get) {
      accepted(memory_.fill(slot, number));
    }
  }
  return slot_owners_[slot] == number;
}

Result<OperationId> Sender::submit(std::uint64_t number) {
  const auto on_done = [this, number](const auto& result) {
    on_completion(number, result ? nullptr : &result.error());
  };
  if (plan_.one_sided()) {
    TransferOptions options{.on_done = on_done};
    if (plan_.verify) {
      options.notify = Notification{handler::moved, bytes_of(number)};
    }
    return plan_.op == Op::put ? session_.put(ranges_, std::move(options))
                               : session_.get(ranges_, std::move(options));
  }
  if (plan_.op == Op::call) {
    return session_.call(handler_, pages_.front(), on_done);
  }
  return plan_.test == Test::pages ? session_.send_gather(handler_, pages_, {.on_done = on_done})
                                   : session_.send(handler_, pages_.front(), {.on_done = on_done});
}

Result<OperationId> Sender::submit_timed(std::uint64_t number) {
  const Clock::time_point start = Clock::now();
  auto submitted = submit(number);
  if (submitted) {
    submit_times_.record(static_cast<std::uint64_t>((Clock::now() - start).count()));
  }
  return submitted;
}

void Sender::on_completion(std::uint64_t number, const Error* error) {
  ++completed_;
  if (error != nullptr) [[unlikely]] {
    accepted(Status(*error));
  } else if (plan_.verify) {
    const std::size_t slot = number % slot_owners_.size();
    slot_owners_[slot] = 0;
    if (plan_.op == Op::get) {
      const Result<bool> intact = memory_.holds(slot, number);
      fetched_.record(number, accepted(intact) && *intact);
    }
  }
}

void Sender::point_at(std::size_t slot) {
  for (std::size_t page = 0; page < plan_.pages; ++page) {
    const std::size_t offset = plan_.local_offset(slot, page);
    pages_[page] = memory_.at(offset, plan_.size);
    ranges_[page] = {&memory_.region(), offset, &remote_, plan_.remote_offset(slot, page),
                     plan_.size};
  }
}

}  // namespace railyard::perf
