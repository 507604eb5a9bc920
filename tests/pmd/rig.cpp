#include "pmd/rig.hpp"

#include <poll.h>

#include <algorithm>
#include <random>
#include <stdexcept>

#include "base/units.hpp"
#include "ib_pmd/rail.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

constexpr Duration patience = 60s;
// A rig that has had no work for this many steps waits between them, to spare the processor.
constexpr unsigned spins_before_waiting = 100;
constexpr unsigned waits_before_doubt = 100;

bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 8 == 0; }

bool claim_and_fill(pmd::Lane* lane, std::string_view frame) {
  if (lane == nullptr) {
    throw std::runtime_error("the lane has closed");
  }
  std::byte* const room = lane->claim(frame.size());
  if (room != nullptr) {
    EXPECT_TRUE(is_aligned(room));
    copy_bytes(room, as_bytes(frame));
  }
  return room != nullptr;
}

}  // namespace

std::string_view pattern(std::size_t seed, std::size_t size) {
  constexpr std::size_t starts = 65521;
  static const std::vector<std::uint64_t> noise = [] {
    std::vector<std::uint64_t> words((4 * mib + starts) / 8 + 1);
    std::ranges::generate(words, std::mt19937_64());
    return words;
  }();
  return as_text(std::as_bytes(std::span(noise))).substr(seed * 251 % starts, size);
}

bool is_readable(int fd) {
  pollfd watched{.fd = fd, .events = POLLIN, .revents = 0};
  return ::poll(&watched, 1, 0) > 0;
}

bool End::try_send(std::string_view frame, pmd::Flush flush) {
  if ((outward != nullptr && outward->is_full()) || !claim_and_fill(lane, frame)) {
    return false;
  }
  commit(frame, flush);
  return true;
}

void End::commit(std::string_view frame, pmd::Flush flush) {
  if (outward != nullptr) {
    outward->on_sent(*this, frame);
  }
  lane->commit(frame.size(), flush);
}

bool End::try_send(std::string_view frame, std::string_view tail) const {
  if (!claim_and_fill(lane, frame)) {
    return false;
  }
  // Overwritten at once, to catch a lane that keeps the pointer.
  std::string borrowed(tail);
  lane->capabilities().tails->commit_with_tail(frame.size(), as_bytes(borrowed));
  borrowed.assign(borrowed.size(), '!');
  return true;
}

bool End::has_candidate_for(std::string_view frame) const {
  return ordered ? !frames.empty() : std::ranges::find(frames, frame) != frames.end();
}

void End::receive_tail() {
  while (tail_missing_ != 0) {
    const MutableBytes missing = std::as_writable_bytes(std::span(tail_)).last(tail_missing_);
    const MutableBytes piece = missing.first(std::min(tail_piece, missing.size()));
    const std::size_t size = lane->capabilities().tails->receive_tail(piece);
    ASSERT_LE(size, piece.size());
    if (size == 0) {
      return;
    }
    tail_missing_ -= size;
    if (tail_missing_ == 0) {
      tails.push_back(std::move(tail_));
    }
  }
}

void End::skip_tail() {
  lane->capabilities().tails->skip_tail();
  tail_missing_ = 0;
}

void End::on_frame_with_tail(Bytes frame, std::size_t tail_size) {
  EXPECT_FALSE(closed) << "a frame came after on_closed";
  EXPECT_EQ(tail_missing_, 0U) << "a frame came before the end of a tail";
  EXPECT_TRUE(is_aligned(frame.data()));
  if (inward != nullptr && !inward->on_arrived(as_text(frame))) {
    return;
  }
  frames.emplace_back(as_text(frame));
  tail_.assign(tail_size, '?');
  tail_missing_ = tail_size;
  after_frame();
}

void End::on_tail() {
  EXPECT_FALSE(closed) << "on_tail came after on_closed";
  when_tail();
}

void End::on_copied(std::uint64_t cookie) {
  EXPECT_FALSE(closed) << "on_copied came after on_closed";
  cookies.push_back(cookie);
}

void End::on_closed(const Error& reason) {
  EXPECT_FALSE(closed) << "on_closed came twice";
  closed = reason;
  batch_at_fault = lane->batch_at_fault();
  lane = nullptr;
  if (outward != nullptr) {
    outward->on_closed(*this);
  }
}

Host::Host(EventLoop& loop, const Driver& driver, std::string_view net)
    : discovery(loop, must(listen_tcp(SocketAddress::parse(driver.discovery_host).value())),
                [this, adopt = driver.adopt](Fd socket) {
                  if (adopt != nullptr && rail) {
                    adopt(*rail, std::move(socket));
                  }
                }),
      context{loop, SocketAddress::local_of(discovery.socket()), driver.connect_timeout,
              [](pmd::Rail&, Bytes) -> Result<pmd::Admission> { return Error(Errc::rejected); }},
      rail(std::move(must(driver.open_rails(must(parse_net_spec(net)).at(0), context)).at(0))),
      port(must(rail->open_port(driver.port))) {}

End& Host::attach(std::unique_ptr<pmd::Lane> lane) {
  End& end = ends.emplace_back();
  end.lane = &port->attach(std::move(lane), end);
  if (pmd::Tails* const tails = end.lane->capabilities().tails) {
    tails->deliver_tails_to(end);
  }
  end.ordered = end.lane->capabilities().ordered;
  if (end.lane->capabilities().packet_size != 0) {
    end.outward = &in_flight;
    end.inward = &peer->in_flight;
  }
  return end;
}

void Host::send_again() {
  for (const auto& [from, bytes] : in_flight.to_send_again()) {
    if (claim_and_fill(from->lane, bytes)) {
      from->lane->commit(bytes.size(), pmd::Flush::now);
      ++sent_again;
    }
  }
}

void Host::doubt_lanes() {
  for (const End& end : ends) {
    if (end.lane != nullptr && end.lane->is_cut()) {
      end.lane->close();
    }
  }
}

bool Host::asleep() const { return mode == Mode::sleepy && waiting_ && !is_readable(port->fd()); }

std::size_t Host::step(Deadline now) {
  if (!port || mode == Mode::stopped || asleep()) {
    return 0;
  }
  const std::size_t done = port->poll(now);
  work += done;
  waiting_ = mode == Mode::sleepy && done == 0 && port->prepare_wait();
  return done;
}

Rig::Rig(const Driver& driver)
    : loop(must(EventLoop::create())),
      connector(*loop, driver, driver.connector_net),
      acceptor(*loop, driver, driver.acceptor_net),
      loses_(driver.loses),
      encrypted_(driver.encrypted) {
  for (auto [from, to] : {std::pair(&connector, &acceptor), std::pair(&acceptor, &connector)}) {
    from->peer = to;
    from->context.state<ib::Hooks>().send_note = [this, receiver = to](std::uint64_t peer,
                                                                       Bytes note) {
      loop->inbox()->post([receiver, peer, copy = Buffer(note.begin(), note.end())] {
        if (receiver->rail) {
          ib::on_note(*receiver->rail, peer, copy);
        }
      });
    };
  }
  acceptor.context.admit = [this](pmd::Rail& rail, Bytes ticket) -> Result<pmd::Admission> {
    EXPECT_EQ(&rail, acceptor.rail.get());
    tickets_shown.emplace_back(as_text(ticket));
    return pmd::Admission{
        acceptor.port, Encoder().append(as_bytes(acceptor_ticket)).take(),
        [this](std::unique_ptr<pmd::Lane> lane) { accepted.push_back(std::move(lane)); },
        if_encrypted(acceptor_keys)};
  };
}

std::size_t Rig::step() {
  loop->run_once({});
  const Deadline now = Clock::now() + clock_lead_;
  const std::size_t work = connector.step(now);
  return work + acceptor.step(now);
}

void Rig::until(std::string_view what, const std::function<bool()>& condition) {
  const Deadline deadline = after(patience);
  for (unsigned spins = 0; !condition();) {
    if (Clock::now() > deadline) {
      throw std::runtime_error("timed out waiting for " + std::string(what));
    }
    spins = step() == 0 ? spins + 1 : 0;
    if (spins > spins_before_waiting) {
      loop->run_once(1ms);
      make_up_for_loss(spins - spins_before_waiting);
    }
  }
}

void Rig::make_up_for_loss(unsigned waits) {
  for (Host* const host : {&connector, &acceptor}) {
    if (!loses_ || !host->port || host->peer->mode == Host::Mode::stopped) {
      continue;
    }
    host->send_again();
    if (waits % waits_before_doubt == 0) {
      host->doubt_lanes();
    }
  }
}

void Rig::idle_for(Duration time) {
  constexpr int steps = 150;
  int taken = 0;
  until("time to pass", [&] {
    clock_lead_ += time / steps;
    return ++taken > steps;
  });
}

pmd::Route Rig::route() const {
  return {.local = connector.context.discovery_address,
          .remote = acceptor.context.discovery_address,
          .lane_index = lane_index,
          .keys = if_encrypted(connector_keys)};
}

std::unique_ptr<pmd::Attempt> Rig::begin_connect(
    std::string_view ticket, Function<void(Result<pmd::Connection>)> on_done) const {
  return connector.rail->connect(connector.port, acceptor.rail->describe(), route(),
                                 as_bytes(ticket), std::move(on_done));
}

Result<pmd::Connection> Rig::connect(std::string_view ticket) {
  std::optional<Result<pmd::Connection>> result;
  const auto attempt = begin_connect(ticket, [&](Result<pmd::Connection> outcome) {
    EXPECT_FALSE(result) << "on_done ran twice";
    result.emplace(std::move(outcome));
  });
  EXPECT_FALSE(result) << "on_done ran inside connect";
  until("the end of the attempt", [&] { return result.has_value(); });
  return std::move(*result);
}

std::unique_ptr<pmd::Lane> Rig::take_accepted() {
  until("the acceptor's lane", [&] { return !accepted.empty(); });
  auto lane = std::move(accepted.front());
  accepted.pop_front();
  return lane;
}

Link Rig::link() {
  End& near = connector.attach(must(connect()).lane);
  const std::string first = "first of lane " + std::to_string(connector.ends.size());
  send(near, first);
  End& far = acceptor.attach(take_accepted());
  EXPECT_EQ(receive(far), first);
  return {near, far};
}

void Rig::send(End& from, std::string_view frame, pmd::Flush flush) {
  until("room for a frame", [&] { return from.try_send(frame, flush); });
}

std::string Rig::receive(End& at) {
  until("a frame", [&] { return !at.frames.empty() || at.closed; });
  if (at.frames.empty()) {
    throw std::runtime_error("the lane closed: " + at.closed->message());
  }
  std::string frame = std::move(at.frames.front());
  at.frames.pop_front();
  return frame;
}

bool Rig::receives(End& at, std::string_view frame) {
  until("a frame", [&] { return at.has_candidate_for(frame) || at.closed; });
  if (!at.ordered && at.has_candidate_for(frame)) {
    at.frames.erase(std::ranges::find(at.frames, frame));
    return true;
  }
  return receive(at) == frame;
}

std::size_t Rig::fill(End& from, std::size_t size) {
  constexpr std::size_t most_bytes = 128 * mib;
  std::size_t count = 0;
  unsigned refusals = 0;
  until("back-pressure", [&] {
    for (; from.try_send(pattern(count, size)); refusals = 0) {
      if (++count * size > most_bytes) {
        throw std::runtime_error("the lane never pushes back");
      }
    }
    return ++refusals > spins_before_waiting + 20;
  });
  return count;
}

}  // namespace railyard::test
