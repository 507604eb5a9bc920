#include "eth_pmd/connector.hpp"

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

constexpr Duration arp_timeout = std::chrono::seconds(3);  // the same as the kernel's

}  // namespace

std::unique_ptr<pmd::Attempt> Connector::connect(Result<Route> route, WorkerSlot slot,
                                                 const pmd::Route& discovered, Bytes ticket,
                                                 Deadline now, Callback on_done) {
  auto attempt = std::make_unique<ConnectAttempt>(std::move(route));
  attempt->slot = slot;
  attempt->key = (random_value<LaneKey>() * pmd::max_lanes_per_pair + discovered.lane_index) << 1U;
  attempt->keys = discovered.keys;
  attempt->info = connect_info_with(ticket, *nic_);
  attempt->on_done = std::move(on_done);
  attempt->begun = now;
  attempts_.push_back(*attempt);
  if (attempt->route) {
    advance(*attempt, now);
  }
  return attempt;
}

std::optional<HeaderTemplate> Connector::header_template_of(const ConnectAttempt& attempt) const {
  const Endpoint& self = nic_->endpoint();
  const auto mac = attempt.route->peer == self.ip ? self.mac : arp_.find(attempt.route->next_hop);
  if (!mac) {
    return std::nullopt;
  }
  return HeaderTemplate(self, attempt.slot, {*mac, attempt.route->peer}, 0, other_end(attempt.key));
}

void Connector::on_tick(Deadline now) {
  // A callback may destroy any of the attempts.
  List<ConnectAttempt> waiting;
  waiting.take_all(attempts_);
  while (ConnectAttempt* const attempt = waiting.front()) {
    attempts_.push_back(*attempt);
    if (attempt->route) {
      advance(*attempt, now);
    } else {
      finish(*attempt, attempt->route.error());
    }
  }
}

void Connector::advance(ConnectAttempt& attempt, Deadline now) {
  const auto header_template = header_template_of(attempt);
  if (header_template && !std::exchange(attempt.found_hop, true)) {
    attempt.tries = 0;
  } else if (now < attempt.next_try) {
    return;
  }
  if (!attempt.found_hop && now > attempt.begun + arp_timeout) {
    finish(attempt,
           fail(Errc::unreachable,
                "{} does not answer ARP on {}; check the cable, and ip and gateway in --net",
                to_string(attempt.route->next_hop), nic_->ethdev().name));
    return;
  }
  // If a try went unanswered, the address may have moved to another MAC.
  if (!header_template || (attempt.tries != 0 && !header_template->is_local())) {
    arp_.ask(attempt.route->next_hop, now);
  }
  if (header_template) {
    nic_->post(*header_template, Type::connect, bytes_of(attempt.info), connect_size);
  }
  attempt.next_try = now + wait_after(attempt.tries++);
}

bool Connector::on_answer(const Headers& headers, Bytes payload) {
  ConnectAttempt* attempt = attempts_.front();
  while (attempt != nullptr && (attempt->key != headers.lane || !attempt->route)) {
    attempt = attempts_.next(*attempt);
  }
  if (attempt == nullptr) {
    return false;
  }
  const auto info = read_connect_info(payload);
  if (headers.type == Type::refuse && !payload.empty()) {
    finish(*attempt, Error(errc_from_wire(load<std::uint8_t>(payload.data())),
                           printable(as_text(payload.subspan(1)))));
  } else if (headers.type == Type::accept && info) {
    // The answer may have come by another router than this rail's gateway.
    const Endpoint& self = nic_->endpoint();
    const auto mac = arp_.find(attempt->route->next_hop).value_or(headers.ethernet.src_addr);
    const HeaderTemplate header_template(self, attempt->slot, {mac, attempt->route->peer},
                                         headers.from_slot, other_end(attempt->key));
    const Bytes ticket = ticket_in(*info);
    finish(*attempt,
           pmd::Connection{make_lane(nic_, header_template, *info, attempt->keys, lane_table_),
                           Buffer(ticket.begin(), ticket.end())});
  } else {
    nic_->count_damaged();
  }
  return true;
}

void Connector::finish(ConnectAttempt& attempt, Result<pmd::Connection> outcome) {
  List<ConnectAttempt>::remove(attempt);
  const Callback on_done = std::move(attempt.on_done);
  on_done(std::move(outcome));
}

}  // namespace railyard::eth
