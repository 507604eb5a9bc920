#include "efa_pmd/dialogue.hpp"

#include <algorithm>

#include "base/backoff.hpp"
#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/units.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

// The fabric itself loses nothing, so a repeat is for a full receive queue or a cut.
constexpr Duration first_repeat = 20ms;
constexpr Duration slowest_repeat = 500ms;
// A late repeat of a first message must not begin its dialogue again.
constexpr Duration remembered_for = 2s;
constexpr std::size_t most_left = 16384;

constexpr std::uint64_t at_other_end(std::uint64_t dialogue) { return dialogue ^ 1U; }
constexpr bool began_elsewhere(std::uint64_t dialogue) { return (dialogue & 1U) != 0; }

Error has_restarted(const Station& peer) {
  return fail(Errc::peer_restarted, "the node at {} has restarted; connect again",
              to_string(peer.gid));
}

}  // namespace

void Dialogue::send(Word word, Bytes fields) {
  if (stage_ == Stage::ended) {
    return;
  }
  const bool was_idle = idle();
  outgoing_.push_back(Encoder().put(word).append(fields).take());
  if (was_idle) {
    start_transmitting();
  }
}

void Dialogue::leave() {
  user_ = nullptr;
  endures_ = false;
  ++all_.left_;
  if (stage_ != Stage::open) {
    end(Errc::closed);
  } else if (idle()) {
    go_on();
  }
}

void Dialogue::start_transmitting() {
  tries_ = 0;
  first_try_ = all_.loop_.now();
  transmit();
}

void Dialogue::transmit() {
  if (stage_ == Stage::probing) {
    post(PacketKind::probe);
  } else {
    post(PacketKind::message, outgoing_.front());
  }
  const Duration wait =
      backoff(++tries_, first_repeat, slowest_repeat, random_value<std::uint64_t>());
  timer_ = all_.loop_.after(wait, [this] {
    const auto self = all_.dialogues_.at(id_);
    if (endures_ || all_.loop_.now() < first_try_ + all_.settings_.patience) {
      transmit();
    } else if (all_.courier_.lacks_handle_for(peer().gid)) {
      end(fail(Errc::no_memory,
               "there was no room for an address handle for {} within {}; other processes fill the "
               "device's table, so give each a max_handles in --net",
               to_string(peer().gid), format_duration(all_.settings_.patience)));
    } else {
      end(fail(Errc::unreachable,
               "the node at {} gave no answer within {}; check that it runs, and that the security "
               "group allows all traffic to and from itself",
               to_string(peer().gid), format_duration(all_.settings_.patience)));
    }
  });
}

void Dialogue::post(PacketKind kind, Bytes body) {
  Packet packet = all_.header(kind, version_);
  packet.to_incarnation = peer_.incarnation;
  packet.dialogue = at_other_end(id_);
  packet.number = acknowledged_;
  packet.received = received_;
  all_.courier_.send(peer(), packet, body);
}

void Dialogue::on_packet(const Packet& packet, Bytes body) {
  if (stage_ == Stage::probing && packet.kind == PacketKind::probe_answer) {
    on_probe_answer(packet);
  }
  if (stage_ != Stage::open) {
    return;
  }
  const bool same_run = packet.from_incarnation == peer_.incarnation;
  if (packet.kind == PacketKind::reset) {
    end(same_run ? Error(Errc::peer_lost, "the peer has given up the EFA connection")
                 : has_restarted(peer()));
    return;
  }
  if (!same_run || (packet.kind != PacketKind::message && packet.kind != PacketKind::ack)) {
    return;
  }
  const bool is_next = packet.kind == PacketKind::message && packet.number == received_;
  received_ += is_next ? 1 : 0;
  if (packet.kind == PacketKind::message) {
    post(PacketKind::ack);
  }
  if (!outgoing_.empty() && packet.received == acknowledged_ + 1) {
    ++acknowledged_;
    outgoing_.pop_front();
    go_on();
  }
  if (is_next && user_ != nullptr) {
    Decoder fields(body);
    const auto word = fields.get<Word>();
    user_->on_message(word, fields);
  }
}

void Dialogue::on_probe_answer(const Packet& packet) {
  const Versions ours = all_.settings_.versions;
  const std::uint8_t common = std::min(ours.newest, packet.speaks.newest);
  if (peer_.incarnation != 0 && peer_.incarnation != packet.from_incarnation) {
    end(has_restarted(peer()));
  } else if (!ours.has(common) || !packet.speaks.has(common)) {
    end(fail(Errc::incompatible,
             "the efa drivers speak versions {} to {} and {} to {}; run the same release on both "
             "nodes",
             ours.oldest, ours.newest, packet.speaks.oldest, packet.speaks.newest));
  } else if (std::exchange(version_, common) != common) {
    transmit();
  } else if (packet.version == version_) {
    peer_.incarnation = packet.from_incarnation;
    stage_ = Stage::open;
    go_on();
  }
}

void Dialogue::on_failure(const Error& reason) {
  if (stage_ != Stage::ended && (!endures_ || reason.code() == Errc::peer_lost)) {
    end(reason);
  }
}

void Dialogue::go_on() {
  timer_.reset();
  if (!outgoing_.empty()) {
    start_transmitting();
  } else if (user_ != nullptr) {
    user_->on_idle();
  } else {
    timer_ = all_.loop_.after(remembered_for, [this] { end(Errc::closed); });
  }
}

/// Destroys it, if its user has left.
void Dialogue::end(const Error& reason) {
  stage_ = Stage::ended;
  outgoing_.clear();
  timer_.reset();
  if (user_ != nullptr) {
    user_->on_end(reason);
  } else {
    --all_.left_;
    const std::uint64_t id = id_;
    all_.dialogues_.erase(id);
  }
}

Dialogues::Dialogues(EventLoop& loop, std::shared_ptr<const Nic> nic, HandleTable& handles,
                     MessageQueue queue, const Settings& settings,
                     Function<void(Dialogue::Ref, Word, Decoder)> on_visitor)
    : loop_(loop),
      settings_(settings),
      incarnation_(random_value<std::uint64_t>() | 1U),
      on_visitor_(std::move(on_visitor)),
      courier_(loop, std::move(nic), handles, std::move(queue),
               {[this](const Packet& packet, Bytes body) { on_packet(packet, body); },
                [this](std::uint64_t theirs, const Error& reason) {
                  if (const auto found = dialogues_.find(at_other_end(theirs));
                      found != dialogues_.end()) {
                    std::shared_ptr(found->second)->on_failure(reason);
                  }
                }}) {}

Dialogue::Ref Dialogues::begin(const Metadata& peer, Dialogue::User& user) {
  const std::uint64_t id = random_value<std::uint64_t>() << 1U;
  const auto& dialogue = dialogues_[id] =
      std::make_shared<Dialogue>(*this, id, peer, settings_.versions.newest);
  dialogue->report_to(user);
  dialogue->start_transmitting();
  return Dialogue::Ref(dialogue.get());
}

bool Dialogues::busy() const {
  return std::ranges::any_of(dialogues_,
                             [](const auto& entry) { return !entry.second->outgoing_.empty(); });
}

void Dialogues::on_packet(const Packet& packet, Bytes body) {
  if (packet.kind == PacketKind::probe) {
    answer(packet, PacketKind::probe_answer);
    return;
  }
  const auto found = dialogues_.find(packet.dialogue);
  const bool for_this_run = packet.to_incarnation == incarnation_;
  if (for_this_run && found != dialogues_.end()) {
    if (const std::shared_ptr dialogue = found->second; dialogue->peer() == packet.from) {
      dialogue->on_packet(packet, body);
    }
  } else if (packet.kind != PacketKind::message) {
    // Late.
  } else if (for_this_run && began_elsewhere(packet.dialogue) && packet.number == 0 &&
             packet.received == 0 && settings_.versions.has(packet.version)) {
    welcome(packet, body);
  } else {
    answer(packet, PacketKind::reset);
  }
}

void Dialogues::welcome(const Packet& packet, Bytes body) {
  if (left_ >= most_left) {
    return;  // The peer will repeat itself.
  }
  const auto dialogue = std::make_shared<Dialogue>(
      *this, packet.dialogue, Metadata{packet.from, packet.from_incarnation}, packet.version);
  dialogues_[packet.dialogue] = dialogue;
  dialogue->stage_ = Dialogue::Stage::open;
  dialogue->on_packet(packet, body);
  Decoder fields(body);
  const auto word = fields.get<Word>();
  on_visitor_(Dialogue::Ref(dialogue.get()), word, fields);
}

/// With no state, and in the version of the question.
void Dialogues::answer(const Packet& question, PacketKind kind) {
  Packet packet = header(kind, question.version);
  packet.to_incarnation = question.from_incarnation;
  packet.dialogue = at_other_end(question.dialogue);
  courier_.send(question.from, packet);
}

Packet Dialogues::header(PacketKind kind, std::uint8_t version) const {
  return {.version = version,
          .kind = kind,
          .speaks = settings_.versions,
          .from = courier_.station(),
          .from_incarnation = incarnation_};
}

}  // namespace railyard::efa
