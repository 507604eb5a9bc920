#include "sim/workload.hpp"

#include <algorithm>

namespace railyard::sim {
namespace {

constexpr std::size_t longest_burst = 40;
// Every call may need a record for its reply.
constexpr std::size_t least_room = most_operations / 2;

std::size_t draw_largest(Random& random) {
  if (random.below(200) == 0) {
    return 2500 * kib;
  }
  return random.chance(6) ? 400 * kib : random.one_of<std::size_t>({300, 20 * kib, 80 * kib});
}

}  // namespace

Mix Mix::draw(Random& random) {
  Mix mix{.largest = draw_largest(random),
          .follow_ups = random.one_of({0U, 10U, 30U}),
          .deadline_percent = random.one_of({0U, 10U, 50U}),
          .cancel_percent = random.one_of({0U, 5U, 30U}),
          .retain_percent = random.one_of({0U, 0U, 20U}),
          .other_thread_percent = random.one_of({0U, 0U, 30U, 100U}),
          .unhandled_percent = random.one_of({0U, 0U, 20U}),
          .lost_region_percent = random.one_of({0U, 0U, 20U}),
          .freeze_percent = random.one_of({0U, 30U}),
          .window_keys = random.one_of({1U, 1U, 2U, 3U}),
          .lease_percent = random.one_of({0U, 0U, 50U, 100U}),
          .page_list_percent = random.one_of({0U, 50U})};
  // Leaving some deeds out of a run makes the others meet more often.
  using enum Deed;
  mix.deeds.assign(2, random.one_of({send, put}));
  for (const Deed deed : {send, call, put, get}) {
    mix.deeds.insert(mix.deeds.end(), random.one_of({0U, 2U, 8U}), deed);
  }
  mix.deeds.insert(mix.deeds.end(), random.one_of({0U, 0U, 6U}), Deed::atomic);
  for (const Deed deed : {burst, flush, take_back}) {
    mix.deeds.insert(mix.deeds.end(), random.below(2), deed);
  }
  mix.deeds.insert(mix.deeds.end(), random.one_of({0U, 0U, 0U, 12U}), tagged);
  return mix;
}

Workload::Workload(World& world, Ledger& ledger, Mix mix)
    : world_(world),
      random_(world.random),
      ledger_(ledger),
      mix_(std::move(mix)),
      bytes_left_(std::max(std::min(12 * mix_.largest, 4 * mix_.largest + 512 * kib), 64 * kib)) {}

Party& Workload::add_session(Process& connector, Memory& its_memory, Process& acceptor,
                             Memory& other_memory) {
  const auto number = static_cast<std::uint32_t>(parties.size() / 2);
  Party& one = parties.emplace_back(number, &connector, &its_memory);
  Party& other = parties.emplace_back(number, &acceptor, &other_memory, &one);
  one.other = &other;
  one.peer_incarnation = acceptor.worker.memory->incarnation;
  other.peer_incarnation = connector.worker.memory->incarnation;
  return one;
}

void Workload::act() {
  constexpr int tries = 4;
  for (int tried = 0; tried < tries; ++tried) {
    if (Party& party = random_.among(parties); party.session && !party.down) {
      act(party);
      return;
    }
  }
}

void Workload::act(Party& party) {
  const bool by_worker = !random_.chance(mix_.other_thread_percent);
  party.process->act(by_worker, [&] { act(party, by_worker); });
}

void Workload::act(Party& party, bool by_worker) {
  if (ledger_.room() < least_room + longest_burst) {
    return;
  }
  switch (random_.among(mix_.deeds)) {
    case Deed::send:
      send(party, by_worker);
      break;
    case Deed::burst:
      send_burst(party, by_worker);
      break;
    case Deed::call:
      call(party, by_worker, draw_size());
      break;
    case Deed::flush:
      flush(party, by_worker);
      break;
    case Deed::put:
      transfer(party, by_worker, Operation::Kind::put, nullptr);
      break;
    case Deed::get:
      transfer(party, by_worker, Operation::Kind::get, nullptr);
      break;
    case Deed::atomic:
      atomic(party, by_worker);
      break;
    case Deed::take_back:
      take_back(party);
      break;
    case Deed::tagged:
      tags_.act(party, by_worker);
      break;
  }
}

std::size_t Workload::draw_size() {
  const std::size_t most = std::clamp<std::size_t>(bytes_left_, 300, mix_.largest);
  std::size_t size = random_.chance(25) ? random_.between(0, most) : random_.scale(0, most);
  if (most > 2 * small_message_size && random_.chance(5)) {
    size = random_.between(small_message_size - 24, wire::credit_size + 24);
  }
  bytes_left_ -= std::min(size, bytes_left_);
  return size;
}

Operation& Workload::draft(Operation::Kind kind, Party& party, bool by_worker, std::size_t size) {
  Operation& op = ledger_.add(kind, party, by_worker);
  op.message = party.memory->fresh_content(size);
  op.buffer = party.memory->copy_of(op.message);
  return op;
}

void Workload::draw_deadline(Operation& op) {
  if (random_.chance(mix_.deadline_percent)) {
    op.deadline = world_.now() + random_.scale(1us, 100ms);
  }
}

Options Workload::options_for(Operation& op) {
  if (!op.watched) {
    return {};
  }
  draw_deadline(op);
  return {[this, &op](const Status& status) { on_ended(op, status); }, op.deadline};
}

void Workload::on_submitted(Operation& op, const Result<OperationId>& result) {
  if (!result) {
    ledger_.on_refused(op, result.error());
    return;
  }
  ledger_.on_accepted(op);
  op.handle = *result;
  if (!op.is_transfer() && (!op.watched || op.buffer.size() <= small_message_size)) {
    op.party->memory->scribble(std::exchange(op.buffer, {}), Scribble::handed_back);
  }
  if (op.watched && op.handle != OperationId::none && random_.chance(mix_.cancel_percent)) {
    world_.after(random_.scale(1us, 30ms), [this, &op] { cancel(op); });
  }
  if (op.region) {
    world_.after(random_.scale(1us, 30ms), [this, &op] { destroy_region(op); });
  }
}

void Workload::cancel(Operation& op) {
  if (!op.ended) {
    ledger_.on_cancel(op);
  }
  op.party->process->act(op.by_worker, [&] { op.party->session.cancel(op.handle); });
}

/// The memory is the application's again at once. The operation is judged by a copy of it.
void Workload::destroy_region(Operation& op) {
  if (!op.region || op.ended) {
    return;
  }
  world_.trace("{} loses its region", op);
  world_.count(Seen::lost_regions);
  op.lost_region = true;
  op.party->process->act(op.by_worker, [&] { op.region = {}; });
  Memory& memory = *op.party->memory;
  memory.scribble(std::exchange(op.buffer, memory.copy_of(op.buffer)), Scribble::handed_back);
}

void Workload::give_up(const std::byte* source) {
  if (Operation* const op = ledger_.lender_of(source); op != nullptr && op->watched) {
    op->given_up_in_read = true;
    op->region ? destroy_region(*op) : cancel(*op);
  }
  tags_.give_up(source);
}

void Workload::on_ended(Operation& op, const Status& status) {
  ledger_.on_ended(op, status);
  if (mix_.follow_ups == 0 || ledger_.room() < least_room || !random_.chance(status ? 40 : 80)) {
    return;
  }
  --mix_.follow_ups;
  if (op.kind == Operation::Kind::put) {
    // The same pages at once, where any late byte of the first put does harm.
    transfer(*op.party, true, Operation::Kind::put, &op);
  } else {
    act(*op.party, true);
  }
}

void Workload::send(Party& party, bool by_worker) {
  Operation& op = draft(Operation::Kind::send, party, by_worker, draw_size());
  op.watched = random_.chance(60);
  op.has_handler = !random_.chance(mix_.unhandled_percent);
  const HandlerId handler = op.has_handler ? op.id : HandlerId{most_operations};
  if (op.watched) {
    on_submitted(op, party.session.send(handler, op.buffer, options_for(op)));
  } else if (random_.chance(20)) {
    const std::size_t half = op.buffer.size() / 2;
    const std::array<Bytes, 2> parts = {op.buffer.first(half), op.buffer.subspan(half)};
    on_submitted(op, party.session.send_gather(handler, parts));
  } else {
    const Status sent = party.session.send(handler, op.buffer);
    on_submitted(op, sent ? Result<OperationId>(OperationId::none) : sent.error());
  }
}

void Workload::send_burst(Party& party, bool by_worker) {
  std::vector<OutgoingMessage> messages(random_.scale(1, longest_burst));
  for (OutgoingMessage& message : messages) {
    Operation& op = draft(Operation::Kind::send, party, by_worker, random_.scale(0, 2 * kib));
    op.watched = false;
    message = {op.id, op.buffer};
  }
  const bool one_by_one = random_.chance(50);
  for (std::span rest(messages); !rest.empty();) {
    const auto taken = party.session.send_burst(one_by_one ? rest.first(1) : rest);
    if (!taken) {
      on_submitted(ledger_[rest.front().handler], taken.error());
      return;
    }
    for (const OutgoingMessage& message : rest.first(*taken)) {
      on_submitted(ledger_[message.handler], OperationId::none);
    }
    rest = rest.subspan(*taken);
  }
}

void Workload::call(Party& party, bool by_worker, std::size_t size) {
  Operation& op = draft(Operation::Kind::call, party, by_worker, size);
  draw_deadline(op);
  const auto on_reply = [this, &op](const Result<Message>& reply) { ledger_.on_reply(op, reply); };
  on_submitted(op, party.session.call(op.id, op.buffer, on_reply, {op.deadline}));
}

void Workload::answer(Operation& call) {
  Party& party = *call.party->other;
  if (random_.chance(5)) {
    call.refusal = Errc::no_reply;
    call.responder = {};
    return;
  }
  if (random_.chance(5) || ledger_.room() == 0) {
    call.refusal = Errc::application;
    std::ignore = call.responder.fail(1, "no");
    return;
  }
  const bool by_worker = party.process->host().owner().is_caller();
  Operation& op = draft(Operation::Kind::reply, party, by_worker, draw_size());
  op.partner = &call;
  call.partner = &op;
  op.watched = random_.chance(40);
  const auto sent = call.responder.reply(op.buffer, options_for(op));
  on_submitted(op, sent);
  if (sent.try_again()) {
    answer(call);
  }
}

void Workload::flush(Party& party, bool by_worker) {
  Operation& op = ledger_.add(Operation::Kind::flush, party, by_worker);
  on_submitted(op, party.session.flush(options_for(op)));
}

void Workload::atomic(Party& party, bool by_worker) {
  Tally*& tally = party.tallies.at(by_worker ? 0 : 1);
  if (tally == nullptr || (tally->state != Window::State::open && random_.chance(50))) {
    tally = &party.other->memory->open_tally();
  }
  for (std::size_t left = random_.scale(1, 8); left != 0; --left) {
    Operation& op = ledger_.add(Operation::Kind::atomic, party, by_worker);
    op.window = tally;
    draw_deadline(op);
    const Atomic add{
        .remote = &tally->keys.front(), .operand = 1, .size = random_.one_of({4U, 8U})};
    const auto on_done = [this, &op](const auto& old) { ledger_.on_fetched(op, old); };
    on_submitted(op, party.session.atomic(add, on_done, {op.deadline}));
  }
}

Window& Workload::choose_window(Memory& memory) {
  if (!memory.windows.empty()) {
    Window& window = random_.among(memory.windows);
    if (memory.windows.size() >= mix_.most_windows ||
        random_.chance(window.state == Window::State::open ? 90 : 30)) {
      return window;
    }
  }
  const std::size_t pages = random_.chance(10) ? random_.between(60, 150) : random_.between(1, 8);
  const std::size_t size = random_.chance(50) ? mix_.largest : random_.scale(1, mix_.largest);
  const std::size_t page_size = std::max<std::size_t>(size / pages, 1);
  // A lease takes a page more, for which the arena has no room if it is a large one.
  return mix_.lease_percent != 0 && page_size < mib && random_.chance(mix_.lease_percent)
             ? memory.open_lease(pages, page_size)
             : memory.open_window(pages, page_size, mix_.window_keys);
}

void Workload::transfer(Party& party, bool by_worker, Operation::Kind kind,
                        const Operation* after) {
  Window& window = after != nullptr ? *after->window : choose_window(*party.other->memory);
  const std::size_t count = window.pages.size();
  std::vector<std::size_t> pages = after != nullptr ? after->pages : std::vector<std::size_t>();
  if (after == nullptr) {
    // Forwards, neighbours merge into one range. Backwards, each is a range of its own.
    const bool backwards = random_.chance(30);
    const std::size_t first = random_.below(count);
    pages.resize(random_.between(1, count));
    for (std::size_t place = 0; place < pages.size(); ++place) {
      pages[place] = (backwards ? first + count - place : first + place) % count;
    }
  }
  std::erase_if(pages, [&](std::size_t index) {
    const Window::Page& page = window.pages[index];
    return page.busy || (page.spoilt_by != nullptr && page.spoilt_by != &party);
  });
  if (after == nullptr || !after->given_up_in_read) {
    pages.resize(std::min(pages.size(), (bytes_left_ + 20 * kib) / window.page_size));
  }
  if (pages.empty()) {
    return;
  }
  const std::size_t size = pages.size() * window.page_size;
  bytes_left_ -= std::min(size, bytes_left_);

  Memory& memory = *party.memory;
  Operation& op = ledger_.add(kind, party, by_worker);
  op.window = &window;
  op.pages = std::move(pages);
  op.content = memory.fresh_content(size);
  op.buffer = memory.copy_of(op.content);
  std::vector<Range> ranges;
  ranges.reserve(op.pages.size() + 1);
  if (random_.chance(mix_.lost_region_percent)) {
    op.region = or_throw(
        RegionCore::register_memory(party.process->worker.memory, op.buffer, Rights::none));
  }
  // One key for all pages or each in turn, so that a page is reached in several ways.
  op.first_key = after != nullptr ? after->first_key + 1 : random_.below(window.keys.size());
  const std::size_t key_step = random_.chance(30) ? 1 : 0;
  for (const std::size_t index : op.pages) {
    ranges.push_back(
        {op.region ? &op.region : &memory.region(),
         (op.region ? 0 : memory.offset_of(op.buffer)) + ranges.size() * window.page_size,
         &window.keys[(op.first_key + index * key_step) % window.keys.size()],
         index * window.page_size, window.page_size});
  }
  if (random_.chance(5)) {
    Range empty = ranges.front();
    empty.size = 0;
    ranges.insert(random_.chance(50) ? ranges.begin() : ranges.end(), empty);
  }
  // Not later, since a put to mapped memory lands during the call.
  for (const std::size_t index : op.pages) {
    party.other->memory->check_page(window, index);
  }
  Options plain = options_for(op);
  TransferOptions options{std::move(plain.on_done), plain.deadline};
  op.notifies = random_.chance(30);
  if (op.notifies) {
    op.message = memory.fresh_content(random_.scale(0, 100));
    options.notify = {op.id, op.message};
  }
  on_submitted(op, start_transfer(op, ranges, options));
  // A reply acknowledges the put's request before the target has begun to read.
  if (kind == Operation::Kind::put && random_.chance(mix_.call_after_put_percent)) {
    call(party, by_worker, 0);
  }
}

Result<OperationId> Workload::start_transfer(Operation& op, std::span<const Range> ranges,
                                             TransferOptions& options) {
  const auto start = [&](const auto& what) {
    return op.kind == Operation::Kind::put ? op.party->session.put(what, std::move(options))
                                           : op.party->session.get(what, std::move(options));
  };
  const bool has_empty_range = ranges.size() != op.pages.size();
  if (mix_.page_list_percent == 0 || has_empty_range || !random_.chance(mix_.page_list_percent)) {
    return start(ranges);
  }
  const Window& window = *op.window;
  const PageRun ours{ranges.front().local, ranges.front().local_offset, window.page_size,
                     ranges.size()};
  const RemotePageRun theirs{ranges.front().remote, 0, window.page_size, window.pages.size()};
  const PageList local = or_throw(PageList::create({&ours, 1}));
  const RemotePageList remote = or_throw(RemotePageList::create({&theirs, 1}));
  std::vector<PageIndex> local_indices;
  std::vector<PageIndex> remote_indices;
  for (const std::size_t page : op.pages) {
    local_indices.push_back(static_cast<PageIndex>(local_indices.size()));
    remote_indices.push_back(static_cast<PageIndex>(page));
  }
  return start(PagePairs{&local, local_indices, &remote, remote_indices});
}

void Workload::take_back(Party& party) {
  if (auto& tallies = party.memory->tallies; !tallies.empty() && random_.chance(30)) {
    if (Tally& tally = random_.among(tallies); tally.state == Window::State::open) {
      party.memory->take_back(tally);
    }
  }
  if (!party.memory->windows.empty()) {
    if (Window& window = random_.among(party.memory->windows);
        window.state == Window::State::open) {
      party.memory->take_back(window);
    }
  }
}

void Workload::on_accept(const Session& session, Bytes greeting) {
  Party& party = parties.at(2 * std::size_t{load<std::uint32_t>(greeting.data())} + 1);
  world_.require(!party.session, "a session was accepted twice");
  party.session = session;
}

void Workload::on_session(const Session& session, SessionEvent event) {
  Party& party = *std::ranges::find(parties, session, &Party::session);
  if (event == SessionEvent::down) {
    ledger_.on_down(party);
    return;
  }
  party.awaits_writable = party.awaits_writable && event != SessionEvent::writable;
  if (event == SessionEvent::writable) {
    tags_.on_writable(party);
  }
  if (mix_.follow_ups != 0) {
    --mix_.follow_ups;
    act(party, true);
  }
}

void Workload::on_message(HandlerId id, const Message& message) {
  ledger_.on_delivered(ledger_[id], message);
  retain(ledger_[id], message);
  if (mix_.follow_ups != 0 && random_.chance(10)) {
    --mix_.follow_ups;
    act(*ledger_[id].party->other, true);
  }
}

void Workload::on_call(HandlerId id, const Message& message, Responder responder) {
  Operation& op = ledger_[id];
  ledger_.on_delivered(op, message);
  retain(op, message);
  op.responder = std::move(responder);
  if (random_.chance(60)) {
    answer(op);
    return;
  }
  world_.after(random_.scale(1us, 20ms), [this, &op] {
    op.party->other->process->act(!random_.chance(mix_.other_thread_percent), [&] { answer(op); });
  });
}

void Workload::retain(const Operation& op, const Message& message) {
  if (random_.chance(mix_.retain_percent)) {
    world_.after(random_.scale(10us, 10ms), [this, &op, payload = *message.retain()] {
      world_.require(same(payload.bytes(), op.message), "promise 2: {} changed while retained", op);
    });
  }
}

bool Workload::awaits_writable() const {
  return std::ranges::any_of(parties, [](const Party& party) {
    return party.awaits_writable && party.safe_until == no_deadline;
  });
}

/// Besides the worker's one overdraft, a session may have its allowance (and another for tagged
/// messages), or what it has retained of one frame. It may also hold one permitted tagged message.
void Workload::check_budgets(const Process& process) const {
  constexpr std::size_t retained_frame = 80 * kib;
  const BlockPool& blocks = *process.host().blocks();
  for (const Budget* const budget : {&blocks.sending, &blocks.receiving}) {
    const std::size_t permitted = budget == &blocks.sending ? tags_.longest() : 0;
    const std::size_t allowance =
        parties.size() / 2 * (std::max(2 * budget->allowance, retained_frame) + permitted);
    world_.require(budget->used <= budget->limit + allowance &&
                       budget->overdraft <= std::max(mix_.largest, 64 * kib),
                   "promise 5: {} is over a budget", process.name());
  }
}

}  // namespace railyard::sim
