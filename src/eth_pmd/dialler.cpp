#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "eth_pmd/handshake.hpp"
#include "eth_pmd/settings.hpp"

namespace railyard::eth {
namespace {

constexpr Duration arp_timeout = std::chrono::seconds(3);  // as the kernel's

}  // namespace

std::unique_ptr<pmd::Attempt> Dialler::dial(Result<Way> way, Seat seat, Bytes ticket, Deadline now,
                                            Callback on_done) {
  auto dial = std::make_unique<Dial>(std::move(way));
  dial->seat = seat;
  dial->key = random_value<LaneKey>() << 1U;
  dial->greeting = greeting_with(ticket, *nic_);
  dial->on_done = std::move(on_done);
  dial->begun = now;
  dials_.push_back(*dial);
  if (dial->way) {
    advance(*dial, now);
  }
  return dial;
}

std::optional<Envelope> Dialler::envelope_of(const Dial& dial) const {
  const Station& self = nic_->station();
  const auto mac = dial.way->peer == self.ip ? self.mac : arp_.find(dial.way->next_hop);
  if (!mac) {
    return std::nullopt;
  }
  return Envelope(self, dial.seat, {*mac, dial.way->peer}, 0, other_end(dial.key));
}

void Dialler::on_tick(Deadline now) {
  // A callback may destroy any of them.
  List<Dial> waiting;
  waiting.take_all(dials_);
  while (Dial* const dial = waiting.front()) {
    dials_.push_back(*dial);
    if (dial->way) {
      advance(*dial, now);
    } else {
      finish(*dial, dial->way.error());
    }
  }
}

void Dialler::advance(Dial& dial, Deadline now) {
  const auto envelope = envelope_of(dial);
  if (envelope && !std::exchange(dial.found_hop, true)) {
    dial.tries = 0;
  } else if (now < dial.next_try) {
    return;
  }
  if (!dial.found_hop && now > dial.begun + arp_timeout) {
    finish(dial, fail(Errc::unreachable,
                      "{} does not answer ARP on {}; check the cable, and ip and gateway in --net",
                      to_string(dial.way->next_hop), nic_->ethdev().name));
    return;
  }
  // After a try in vain, the address may have moved.
  if (!envelope || (dial.tries != 0 && !envelope->is_local())) {
    arp_.ask(dial.way->next_hop, now);
  }
  if (envelope) {
    nic_->post(*envelope, Type::connect, bytes_of(dial.greeting), connect_size);
  }
  dial.next_try = now + wait_after(dial.tries++);
}

bool Dialler::on_answer(const Headers& headers, Bytes payload) {
  Dial* dial = dials_.front();
  while (dial != nullptr && (dial->key != headers.lane || !dial->way)) {
    dial = dials_.next(*dial);
  }
  if (dial == nullptr) {
    return false;
  }
  const auto greeting = read_greeting(payload);
  if (headers.type == Type::refuse && !payload.empty()) {
    finish(*dial, Error(errc_from_wire(load<std::uint8_t>(payload.data())),
                        printable(as_text(payload.subspan(1)))));
  } else if (headers.type == Type::accept && greeting) {
    // The answer may have come by another router than ours.
    const Station& self = nic_->station();
    const auto mac = arp_.find(dial->way->next_hop).value_or(headers.ethernet.src_addr);
    const Envelope envelope(self, dial->seat, {mac, dial->way->peer}, headers.from_seat,
                            other_end(dial->key));
    const Bytes ticket = ticket_in(*greeting);
    finish(*dial, pmd::Connection{make_lane(nic_, envelope, *greeting, roster_),
                                  Buffer(ticket.begin(), ticket.end())});
  } else {
    nic_->count_damaged();
  }
  return true;
}

void Dialler::finish(Dial& dial, Result<pmd::Connection> outcome) {
  List<Dial>::remove(dial);
  const Callback on_done = std::move(dial.on_done);
  on_done(std::move(outcome));
}

}  // namespace railyard::eth
