#include "eth_pmd/handshake.hpp"

namespace railyard::eth {
namespace {

// Anyone can cause a refusal, so only so many are remembered, and not for long.
constexpr std::size_t most_answers = 4096;
constexpr Duration refusal_lifetime = std::chrono::seconds(5);

}  // namespace

void Acceptor::on_connect(const Headers& headers, Bytes payload) {
  const auto greeting = read_greeting(payload);
  // A key with its lowest bit clear might be that of one of our own attempts.
  if (!greeting || payload.size() < connect_size || headers.lane % 2 == 0) {
    nic_->count_damaged();
    return;
  }
  const Deadline now = context_.loop.now();
  if (const auto known = answers_.find(headers.lane); known != answers_.end()) {
    send(known->second, now);
  } else if (!lives(roster_, headers.lane)) {
    Answer answer = judge(headers, *greeting);
    send(answer, now);
    if (answer.type == Type::accept || answers_.size() < most_answers) {
      answers_.emplace(headers.lane, std::move(answer));
    }
  }
}

Acceptor::Answer Acceptor::judge(const Headers& headers, const Greeting& greeting) {
  const Deadline now = context_.loop.now();
  const auto admission = context_.admit(rail_, ticket_in(greeting));
  Headers reply_to = headers;
  if (!admission) {
    const Error& error = admission.error();
    reply_to.to_seat = 0;
    return {Envelope::reply_to(reply_to), Type::refuse,
            Encoder()
                .put(static_cast<std::uint8_t>(error.code()))
                .append(as_bytes(error.detail().substr(0, pmd::refusal_detail_size)))
                .take(),
            now + refusal_lifetime};
  }
  reply_to.to_seat = static_cast<const Port&>(*admission->port).seat();
  const Envelope envelope = Envelope::reply_to(reply_to);
  auto lane = make_lane(nic_, envelope, greeting, roster_);
  Answer answer{envelope, Type::accept,
                Encoder().put(greeting_with(admission->ticket, *nic_)).take(),
                now + context_.connect_timeout, lane->life()};
  admission->on_lane(std::move(lane));
  return answer;
}

void Acceptor::send(Answer& answer, Deadline now) {
  nic_->post(answer.envelope, answer.type, answer.payload);
  answer.next_try = now + wait_after(answer.tries++);
}

/// A connector that has given up answers a repeated `accept` with `close`.
void Acceptor::repeat_and_expire(Deadline now) {
  for (auto place = answers_.begin(); place != answers_.end();) {
    Answer& answer = place->second;
    const std::shared_ptr<Life> lane = answer.lane.lock();
    if (now > answer.expires || (lane && lane->heard)) {
      place = answers_.erase(place);
      continue;
    }
    if (lane && now >= answer.next_try) {
      send(answer, now);
    }
    ++place;
  }
}

}  // namespace railyard::eth
