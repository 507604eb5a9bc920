#include "eth_pmd/acceptor.hpp"

namespace railyard::eth {
namespace {

// Anyone can cause a refusal, so only so many are remembered, and not for long.
constexpr std::size_t max_answers = 4096;
constexpr Duration refusal_lifetime = std::chrono::seconds(5);

}  // namespace

void Acceptor::on_connect(const Headers& headers, Bytes payload) {
  const auto info = read_connect_info(payload);
  // A key with its lowest bit clear might be that of one of this rail's own attempts.
  if (!info || payload.size() < connect_size || headers.lane % 2 == 0) {
    nic_->count_damaged();
    return;
  }
  const Deadline now = context_.loop.now();
  if (const auto known = answers_.find(headers.lane); known != answers_.end()) {
    send(known->second, now);
  } else if (!is_alive(lane_table_, headers.lane)) {
    Answer answer = answer_connect(headers, *info);
    send(answer, now);
    if (answer.type == Type::accept || answers_.size() < max_answers) {
      answers_.emplace(headers.lane, std::move(answer));
    }
  }
}

Acceptor::Answer Acceptor::answer_connect(const Headers& headers, const ConnectInfo& info) {
  const Deadline now = context_.loop.now();
  const auto admission = context_.admit(rail_, ticket_in(info));
  Headers reply_to = headers;
  if (!admission) {
    const Error& error = admission.error();
    reply_to.to_slot = 0;
    return {HeaderTemplate::reply_to(reply_to), Type::refuse,
            Encoder()
                .put(static_cast<std::uint8_t>(error.code()))
                .append(as_bytes(error.detail().substr(0, pmd::refusal_detail_size)))
                .take(),
            now + refusal_lifetime};
  }
  reply_to.to_slot = static_cast<const Port&>(*admission->port).slot();
  const HeaderTemplate header_template = HeaderTemplate::reply_to(reply_to);
  auto lane = make_lane(nic_, header_template, info, admission->keys, lane_table_);
  Answer answer{header_template, Type::accept,
                Encoder().put(connect_info_with(admission->ticket, *nic_)).take(),
                now + context_.connect_timeout, lane->shared()};
  admission->on_lane(std::move(lane));
  return answer;
}

void Acceptor::send(Answer& answer, Deadline now) {
  nic_->post(answer.header_template, answer.type, answer.payload);
  answer.next_try = now + wait_after(answer.tries++);
}

/// A connector that has given up answers a repeated `accept` with `close`.
void Acceptor::repeat_and_expire(Deadline now) {
  for (auto place = answers_.begin(); place != answers_.end();) {
    Answer& answer = place->second;
    const std::shared_ptr<LaneShared> lane = answer.lane.lock();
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
