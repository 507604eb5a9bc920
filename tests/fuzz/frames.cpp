// A session whose peer may send anything, while its own user goes on working. After a byte of
// `Manner`, each part of the input is a step: a frame that arrives, or something that the user or
// the lane does.

#include <map>
#include <ranges>

#include "fuzz/target.hpp"
#include "memory/lease.hpp"
#include "session/rig.hpp"

namespace railyard::test::fuzz {
namespace {

struct Manner {
  static constexpr std::uint8_t checksums = 1;
  static constexpr std::uint8_t like_shm = 2;
};

enum class Step : std::uint8_t {
  frame,        ///< `FrameStart` and a body
  bytes,        ///< a frame as it stands
  acknowledge,  ///< all that the session has sent, and 8 more credits
  // These take a 16-bit number: a size, or which one.
  send,
  call,
  put,
  get,
  flush,
  cancel,
  reply,
  complete_copy,
  revoke,
  block_lane,
  close,
  send_tagged,
  receive,  ///< whose low bit is the tag, and whose next makes it a claim
  atomic,
  revoke_lease,
};

struct FrameStart {
  Step step = Step::frame;
  wire::Kind kind{};
  std::uint8_t flags = 0;
  std::int8_t ahead = 0;  ///< of the frame whose turn it is
};

// No fuzzer would guess these. In a frame they stand for three keys, and the user's latest
// operation.
constexpr std::uint64_t latest = 0x4c4c4c4c4c4c4c4c;
constexpr KeyName readable_name{0x5252525252525252, {}};
constexpr KeyName writable_name{0x5757575757575757, {}};
constexpr KeyName leased_name{0x5050505050505050, {}};
constexpr std::size_t leased_page_size = 1000;
constexpr std::size_t region_size = 128 * kib;
constexpr std::uint64_t peers_key_id = 5;
constexpr KeyFields peers_key_fields{.rights = Rights::read_write,
                                     .incarnation = ScriptedSession::peer_incarnation,
                                     .size = region_size,
                                     .name = {peers_key_id, {}}};
constexpr HandlerId call_handler = 2;
constexpr std::size_t most_steps = 64;
constexpr std::byte untouched{7};

/// What must outlive the session.
struct Ledger {
  Buffer readable = Buffer(region_size, untouched);
  Buffer writable = Buffer(region_size);
  Buffer leased = Buffer(region_size, untouched);  ///< only its odd pages are lent
  Buffer local = Buffer(region_size);
  std::vector<OperationId> accepted;
  std::map<std::size_t, unsigned> endings;  ///< by place in `accepted`
  unsigned open_receives = 0;
};

Config config_with_checksums(bool checksums) {
  Config settings;
  must(settings.set("max-message-size", "1M"));
  must(settings.set("max-operations", "64"));
  must(settings.set("queue-depth", "16"));
  must(settings.set("receive-budget", "0"));  // so that one unexpected message pauses the peer
  must(settings.set("checksums", checksums ? "true" : "false"));
  return settings;
}

const std::shared_ptr<BlockPool>& shared_blocks() {
  must(start_eal());
  static const auto blocks = must(BlockPool::create(region_size, mib, 0));
  return blocks;
}

template <Plain T>
void substitute(Buffer& body, const T& stand_in, const T& value) {
  if (const auto place = std::ranges::search(body, bytes_of(stand_in)); !place.empty()) {
    store(place.data(), value);
  }
}

Lease lease_odd_pages(const Region& region) {
  const PageRun run{&region, 0, leased_page_size, region_size / leased_page_size};
  std::vector<PageIndex> indices;
  for (PageIndex index = 1; index < run.count; index += 2) {
    indices.push_back(index);
  }
  return must(must(PageList::create({&run, 1})).lease(indices, Rights::read_write));
}

class Player : ScriptedSession {
 public:
  Player(Ledger& ledger, std::uint8_t manner)
      : ScriptedSession(config_with_checksums((manner & Manner::checksums) != 0),
                        (manner & Manner::like_shm) != 0 ? Like::shm : Like::rdma, shared_blocks()),
        ledger_(ledger) {
    host->handlers().set(call_handler,
                         CallHandler([calls = calls_](const Message&, Responder call) {
                           calls->push_back(std::move(call));
                         }));
  }
  ~Player() {
    host->handlers().set(call_handler, CallHandler());
    calls_->clear();
    port->lane().close();  // or the session would linger for its peer
  }

  void play(Bytes step) {
    Decoder fields(step);
    const auto what = fields.get<Step>();
    if (what == Step::frame) {
      arrive(step);
    } else if (!lane_is_open()) {
      return;
    } else if (what == Step::bytes && !fields.rest().empty()) {
      feed({fields.rest().begin(), fields.rest().end()});
    } else if (what == Step::acknowledge) {
      acknowledge();
    } else {
      act(what, fields.get<std::uint16_t>());
      host->poll();
    }
    if (const Status status = session.status(); !status) {
      require_plain(status.error());
    }
  }

 private:
  [[nodiscard]] bool lane_is_open() const { return port->user != nullptr; }

  void arrive(Bytes step) {
    Decoder fields(step);
    const auto start = fields.get<FrameStart>();
    Buffer body(fields.rest().begin(), fields.rest().end());
    substitute(body, readable_name, fields_of(readable_.key()).name);
    substitute(body, writable_name, fields_of(writable_.key()).name);
    substitute(body, leased_name, fields_of(lease_.key()).name);
    if (!ledger_.accepted.empty()) {
      substitute(body, latest, static_cast<std::uint64_t>(ledger_.accepted.back()));
    }
    const std::uint32_t turn = header.number;
    header.number += static_cast<std::uint32_t>(start.ahead);
    header.flags = start.flags;
    say(start.kind, body);
    header.number = start.ahead == 0 ? header.number : turn;
    header.flags = 0;
  }

  void acknowledge() {
    for (const Buffer& sent : std::exchange(port->lane().sent, {})) {
      const auto theirs = load<wire::Header>(sent.data());
      if (wire::is_numbered(theirs.kind) && !wire::before(theirs.number, header.received)) {
        header.received = header.delivered = theirs.number + 1;
      }
    }
    header.credits += wire::base_credits;
    say(wire::Kind::ack);
  }

  void act(Step what, std::size_t number) {
    const auto on_end = [&endings = ledger_.endings, place = ledger_.accepted.size()](
                            const auto& /*result*/) { ++endings[place]; };
    const Bytes payload = Bytes(ledger_.readable).first(number);
    const Range range{&local_, 0, &peers_key_, 0, 2 * number};
    if (what == Step::send) {
      note(session.send(1, payload, {on_end}));
    } else if (what == Step::call) {
      note(session.call(1, payload, on_end));
    } else if (what == Step::put) {
      note(session.put(range, {on_end}));
    } else if (what == Step::get) {
      note(session.get(range, {on_end}));
    } else if (what == Step::flush) {
      note(session.flush({on_end}));
    } else if (what == Step::cancel && number < ledger_.accepted.size()) {
      session.cancel(ledger_.accepted[number]);
    } else if (what == Step::reply && !calls_->empty()) {
      std::ignore = calls_->back().reply(payload);
      calls_->pop_back();
    } else if (what == Step::complete_copy && !port->lane().posted.empty()) {
      const std::uint64_t cookie = port->lane().posted.front();
      port->lane().posted.pop_front();
      port->user->on_copied(cookie);
    } else if (what == Step::revoke) {
      std::ignore = writable_.revoke(writable_.key(), [] {});
    } else if (what == Step::block_lane) {
      port->lane().full = number != 0;
    } else if (what == Step::close) {
      session.close();
    } else if (what == Step::send_tagged) {
      note(session.send_tagged({number % 2, payload}, {on_end}));
    } else if (what == Step::receive) {
      receive(number);
    } else if (what == Step::atomic) {
      note(session.atomic({AtomicOp::add, &peers_key_, number, 1}, on_end));
    } else if (what == Step::revoke_lease) {
      Access::core(lease_)->revoke({});
    }
  }

  void receive(std::size_t number) {
    unsigned& open = ledger_.open_receives;
    ReceiveHandler on_done = [&open](const Status&, const Envelope&) { require(open-- != 0); };
    ClaimHandler on_claim = [&open](const Result<ClaimedMessage>&) { require(open-- != 0); };
    must(host->receives().submit(
        {.kind = (number & 2U) != 0 ? Receive::Kind::claim : Receive::Kind::receive,
         .tag = number % 2,
         .mask = 1,
         .buffer = MutableBytes(ledger_.local).first(number),
         .on_done = &on_done,
         .on_claim = &on_claim}));
    ++open;
  }

  void note(const Result<OperationId>& operation) {
    if (operation) {
      ledger_.accepted.push_back(*operation);
    }
  }

  Ledger& ledger_;
  std::shared_ptr<std::vector<Responder>> calls_ = std::make_shared<std::vector<Responder>>();
  Region readable_ = must(RegionCore::register_memory(memory, ledger_.readable, Rights::read));
  Region writable_ =
      must(RegionCore::register_memory(memory, ledger_.writable, Rights::read_write));
  Region local_ = must(RegionCore::register_memory(memory, ledger_.local, Rights::none));
  Region leased_ = must(RegionCore::register_memory(memory, ledger_.leased, Rights::read_write));
  Lease lease_ = lease_odd_pages(leased_);
  Key peers_key_ = must(Key::decode(bytes_of(peers_key_fields)));
};

void play_session(Bytes input) {
  Ledger ledger;
  {
    Decoder decoder(input);
    Player player(ledger, decoder.get<std::uint8_t>());
    const std::vector<Buffer> steps = parts_of(decoder.rest());
    for (const Buffer& step : steps | std::views::take(most_steps)) {
      player.play(step);
    }
  }
  require(ledger.endings.size() == ledger.accepted.size() && ledger.open_receives == 0);
  for (const auto& [place, endings] : ledger.endings) {
    require(endings == 1);
  }
  require(shared_blocks()->sending.used == 0 && shared_blocks()->receiving.used == 0);
  static const Buffer original(region_size, untouched);
  require(as_text(ledger.readable) == as_text(original));
  for (std::size_t offset = 0; offset < region_size; offset += 2 * leased_page_size) {
    require(as_text(ledger.leased).substr(offset, leased_page_size) ==
            as_text(original).substr(offset, leased_page_size));
  }
}

template <class... Fields>
Buffer arrival(FrameStart start, const Fields&... fields) {
  Encoder step;
  step.put(start);
  (step.put(fields), ...);
  return step.take();
}

Buffer action(Step step, std::uint16_t number = 0) {
  return Encoder().put(step).put(number).take();
}

std::vector<Buffer> scripts() {
  using namespace wire;
  using enum Kind;
  constexpr auto frame = Step::frame;
  constexpr std::uint64_t word = 1;
  constexpr LaneId lane = ScriptedSession::lane_id;
  constexpr Record large{20000, 1, RecordType::message, 0};
  const Buffer acknowledged = action(Step::acknowledge);
  const Buffer granted = arrival({frame, grant}, Grant{peers_key_id, region_size, {1, 1, 3}, lane});
  const Buffer message = arrival({frame, messages}, Record{8, 1, RecordType::message, 0}, word);
  const Buffer whole =
      arrival({frame, messages}, Record{8, 0, RecordType::tagged, 0}, word, word, word);
  const Buffer offered =
      arrival({frame, messages}, Record{sizeof(TagOffer), 0, RecordType::tag_offer, 0}, word, word,
              word, std::uint64_t{5}, peers_key_fields);
  return {
      join_parts({action(Step::receive, 5), whole, whole, arrival({frame, tag_paused}), offered,
                  action(Step::receive, 3),
                  arrival({frame, messages}, Record{0, 0, RecordType::tag_withdrawn, 0}, word)}),
      join_parts({offered, action(Step::receive, 9), arrival({frame, tag_ask}, word, word + 1),
                  action(Step::receive, 8), acknowledged}),
      join_parts({arrival({frame, tag_pause}, 1U), action(Step::send_tagged, 9), acknowledged,
                  arrival({frame, messages}, Record{0, 0, RecordType::tag_taken, 0}, latest),
                  action(Step::send_tagged, 40000), arrival({frame, tag_permit}, word),
                  action(Step::cancel, 1), arrival({frame, tag_pause}, 0U)}),
      join_parts({arrival({frame, messages, 0, 1}, Record{0, 0, RecordType::barrier, 0}), message}),
      join_parts({arrival({frame, messages}, Record{0, call_handler, RecordType::call, 0}, word),
                  action(Step::reply, 30000), arrival({frame, pull}, 1U), acknowledged}),
      join_parts({action(Step::call, 8), acknowledged,
                  arrival({frame, messages}, Record{0, 0, RecordType::reply, 0}, latest)}),
      join_parts({action(Step::send, 40000), action(Step::flush), action(Step::cancel),
                  arrival({frame, pull}, 1U), acknowledged, action(Step::close)}),
      join_parts({arrival({frame, offer}, Offer{large, 0, {}, 0}),
                  arrival({frame, chunk}, Data{1, 0, 0, {}}, word),
                  arrival({frame, chunk, flag::tombstone}, Data{1, 8, 0, {}}, word),
                  arrival({frame, withdrawn}, Withdrawn{1, 3})}),
      join_parts({arrival({frame, offer}, Offer{large, 0, {1, 1, 1}, lane}),
                  action(Step::complete_copy), arrival({frame, filled}, 1U)}),
      join_parts({arrival({frame, put, flag::last}, Data{1, 0, 0, writable_name}, word),
                  arrival({frame, put, flag::last}, Data{2, 0, 0, readable_name}, word)}),
      join_parts(
          {arrival({frame, get, flag::last}, Request{1, 0}, Piece{readable_name, 0, 50000, 0, 0}),
           action(Step::block_lane, 1), acknowledged, action(Step::block_lane)}),
      join_parts({arrival({frame, put_from, flag::last}, Request{1, lane},
                          Piece{writable_name, 0, 50000, 1, 1}),
                  action(Step::revoke), action(Step::complete_copy)}),
      join_parts({arrival({frame, put_shared, flag::last}, Request{1, lane}, Share{1, 100, {}},
                          Piece{writable_name, 0, 100, 0, 0})}),
      join_parts({arrival({frame, look_up}, LookUp{writable_name, lane}), action(Step::revoke),
                  arrival({frame, recalled})}),
      join_parts({action(Step::get, 60000), granted, arrival({frame, recall}, ~pmd::GroupMask{}),
                  action(Step::complete_copy)}),
      join_parts({action(Step::get, 4), arrival({frame, get_data}, Data{latest, 0, 0, {}}, word),
                  arrival({frame, done}, Done{latest, Done::Verdict::complete, 0, 0, 0})}),
      join_parts({action(Step::put, 60000), granted, acknowledged,
                  arrival({frame, done}, Done{latest, Done::Verdict::resend, 0, 0, 0})}),
      join_parts({arrival({frame, fragment}, Fragment{8, 0, messages, 0},
                          Record{0, 1, RecordType::message, 0}),
                  arrival({frame, probe}, Probe{1, 0, 0}),
                  arrival({frame, ack}, Ack{1, 1, 1}, 'a')}),
      join_parts({arrival({frame, give_back, flag::credit_request}, 0U),
                  arrival({frame, lane_request}, LaneRequest{0, 1}), arrival({frame, fenced}, 9U),
                  arrival({frame, fence}, Fence{lane, 0})}),
      join_parts({arrival({frame, atomics},
                          wire::Atomic{1, writable_name, 8, 1, 0, AtomicOp::compare_swap, 8},
                          wire::Atomic{2, leased_name, 996, 1, 0, AtomicOp::add, 4},
                          wire::Atomic{3, readable_name, 0, 1, 0, AtomicOp::swap, 8})}),
      join_parts({action(Step::atomic, 8), action(Step::flush), action(Step::atomic),
                  arrival({frame, fetched}, Fetched{latest, 5, 0})}),
      join_parts({arrival({frame, put, flag::last}, Data{1, 996, 0, leased_name}, word),
                  arrival({frame, put_from, flag::last}, Request{2, lane},
                          Piece{leased_name, 500, 30000, 1, 1})}),
      join_parts(
          {arrival({frame, look_up}, LookUp{leased_name, lane}),
           arrival({frame, get, flag::last}, Request{1, 0}, Piece{leased_name, 10, 30000, 0, 0}),
           action(Step::revoke_lease), acknowledged}),
      join_parts(
          {action(Step::get, 60000),
           arrival({frame, extents}, std::uint64_t{lane}, Extent{100, 1, 1}, Extent{5000, 9, 2}),
           granted, arrival({frame, recall}, pmd::GroupMask{}, peers_key_id),
           action(Step::complete_copy)}),
      join_parts({message, arrival({frame, Kind::close}, Close{4}, word)}),
  };
}

std::vector<Buffer> session_samples() {
  std::vector<Buffer> samples;
  for (const Buffer& script : scripts()) {
    for (const std::uint8_t manner : {std::uint8_t{0}, Manner::checksums, Manner::like_shm}) {
      samples.push_back(Encoder().put(manner).append(script).take());
    }
  }
  return samples;
}

}  // namespace

const Target frames{"frames", play_session, session_samples};

}  // namespace railyard::test::fuzz
