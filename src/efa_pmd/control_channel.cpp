#include "efa_pmd/control_channel.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/random.hpp"
#include "base/units.hpp"
#include "pmd/handshake.hpp"

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

// The fabric itself loses nothing, so a repeat is for a full receive queue or a cut.
constexpr Duration first_repeat = 20ms;
// A closed channel is remembered, so that a late repeat of its first message does not open it
// again.
constexpr Duration remembered_for = 2s;
constexpr std::size_t max_orphans = 16384;

constexpr std::uint64_t at_other_end(std::uint64_t channel) { return channel ^ 1U; }
constexpr bool began_elsewhere(std::uint64_t channel) { return (channel & 1U) != 0; }

Error has_restarted(const ManagerAddress& peer) {
  return fail(Errc::peer_restarted, "the node at {} has restarted; connect again",
              to_string(peer.gid));
}

}  // namespace

void ControlChannel::send(MessageType type, Bytes fields) {
  if (stage_ == Stage::ended) {
    return;
  }
  const bool was_idle = idle();
  outgoing_.push_back(Encoder().put(type).append(fields).take());
  if (was_idle) {
    start_transmitting();
  }
}

void ControlChannel::leave() {
  user_ = nullptr;
  timeout_disabled_ = false;
  ++all_.orphans_;
  if (stage_ != Stage::open) {
    end(Errc::closed);
  } else if (idle()) {
    proceed();
  }
}

void ControlChannel::start_transmitting() {
  transmit();
  const Deadline limit = all_.loop_.now() + all_.settings_.timeout;
  pmd::repeat(all_.loop_, timer_, first_repeat, [this, limit] {
    const auto self = all_.channels_.at(id_);
    if (timeout_disabled_ || all_.loop_.now() < limit) {
      transmit();
    } else if (all_.manager_qp_.lacks_handle_for(peer().gid)) {
      end(fail(Errc::no_memory,
               "there was no room for an address handle for {} within {}; other processes fill the "
               "device's table, so give each a max_handles in --net",
               to_string(peer().gid), format_duration(all_.settings_.timeout)));
    } else {
      end(fail(Errc::unreachable,
               "the node at {} gave no answer within {}; check that it runs, and that the security "
               "group allows all traffic to and from itself",
               to_string(peer().gid), format_duration(all_.settings_.timeout)));
    }
  });
}

void ControlChannel::transmit() {
  if (stage_ == Stage::probing) {
    post(PacketKind::probe);
  } else {
    post(PacketKind::message, outgoing_.front());
  }
}

void ControlChannel::post(PacketKind kind, Bytes body) {
  ControlHeader packet = all_.header(kind, version_);
  packet.to_incarnation = peer_.incarnation;
  packet.channel = at_other_end(id_);
  packet.number = acknowledged_;
  packet.received = received_;
  all_.manager_qp_.send(peer(), packet, body);
}

void ControlChannel::on_packet(const ControlHeader& packet, Bytes body) {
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
    proceed();
  }
  if (is_next && user_ != nullptr) {
    Decoder fields(body);
    const auto type = fields.get<MessageType>();
    user_->on_message(type, fields);
  }
}

void ControlChannel::on_probe_answer(const ControlHeader& packet) {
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
    proceed();
  }
}

void ControlChannel::on_completion(VendorError error) {
  if (stage_ != Stage::ended && user_ != nullptr) {
    user_->on_completion(error);
  }
}

void ControlChannel::on_failure(const Error& reason) {
  if (stage_ != Stage::ended && (!timeout_disabled_ || reason.code() == Errc::peer_lost)) {
    end(reason);
  }
}

void ControlChannel::proceed() {
  timer_.reset();
  if (!outgoing_.empty()) {
    start_transmitting();
  } else if (user_ != nullptr) {
    user_->on_idle();
  } else {
    timer_ = all_.loop_.after(remembered_for, [this] { end(Errc::closed); });
  }
}

/// This destroys the channel if its user has left.
void ControlChannel::end(const Error& reason) {
  stage_ = Stage::ended;
  outgoing_.clear();
  timer_.reset();
  if (user_ != nullptr) {
    user_->on_end(reason);
  } else {
    --all_.orphans_;
    const std::uint64_t id = id_;
    all_.channels_.erase(id);
  }
}

ControlChannels::ControlChannels(
    EventLoop& loop, std::shared_ptr<const Nic> nic, AddressHandleTable& handles,
    MessageQueue queue, const Settings& settings,
    Function<void(ControlChannel::Ref, MessageType, Decoder)> on_incoming)
    : loop_(loop),
      settings_(settings),
      incarnation_(random_value<std::uint64_t>() | 1U),
      on_incoming_(std::move(on_incoming)),
      manager_qp_(loop, std::move(nic), handles, std::move(queue),
                  {[this](const ControlHeader& packet, Bytes body) { on_packet(packet, body); },
                   [this](std::uint64_t theirs, const Error& reason) {
                     if (const auto channel = find_ours(theirs)) {
                       channel->on_failure(reason);
                     }
                   },
                   [this](std::uint64_t theirs, VendorError error) {
                     if (const auto channel = find_ours(theirs)) {
                       channel->on_completion(error);
                     }
                   }}) {}

std::shared_ptr<ControlChannel> ControlChannels::find_ours(std::uint64_t theirs) const {
  const auto found = channels_.find(at_other_end(theirs));
  return found != channels_.end() ? found->second : nullptr;
}

ControlChannel::Ref ControlChannels::begin(const Metadata& peer, ControlChannel::User& user) {
  const std::uint64_t id = random_value<std::uint64_t>() << 1U;
  const auto& channel = channels_[id] =
      std::make_shared<ControlChannel>(*this, id, peer, settings_.versions.newest);
  channel->report_to(user);
  channel->start_transmitting();
  return ControlChannel::Ref(channel.get());
}

bool ControlChannels::busy() const {
  return std::ranges::any_of(channels_,
                             [](const auto& entry) { return !entry.second->outgoing_.empty(); });
}

void ControlChannels::end_all(const Error& reason) {
  // Ending one removes it, and may end others.
  const auto all = channels_;
  for (const auto& [id, channel] : all) {
    if (channel->stage_ != ControlChannel::Stage::ended) {
      channel->end(reason);
    }
  }
}

void ControlChannels::on_packet(const ControlHeader& packet, Bytes body) {
  if (packet.kind == PacketKind::probe) {
    answer(packet, PacketKind::probe_answer);
    return;
  }
  const auto found = channels_.find(packet.channel);
  const bool for_this_run = packet.to_incarnation == incarnation_;
  if (for_this_run && found != channels_.end()) {
    if (const std::shared_ptr channel = found->second; channel->peer() == packet.from) {
      channel->on_packet(packet, body);
    }
  } else if (packet.kind != PacketKind::message) {
    // The packet is late, and needs no answer.
  } else if (for_this_run && began_elsewhere(packet.channel) && packet.number == 0 &&
             packet.received == 0 && settings_.versions.has(packet.version)) {
    accept(packet, body);
  } else {
    answer(packet, PacketKind::reset);
  }
}

void ControlChannels::accept(const ControlHeader& packet, Bytes body) {
  if (orphans_ >= max_orphans) {
    return;  // The peer will repeat itself.
  }
  const auto channel = std::make_shared<ControlChannel>(
      *this, packet.channel, Metadata{packet.from, packet.from_incarnation}, packet.version);
  channels_[packet.channel] = channel;
  channel->stage_ = ControlChannel::Stage::open;
  channel->on_packet(packet, body);
  Decoder fields(body);
  const auto type = fields.get<MessageType>();
  on_incoming_(ControlChannel::Ref(channel.get()), type, fields);
}

/// Answers without keeping any state, in the version of the question.
void ControlChannels::answer(const ControlHeader& question, PacketKind kind) {
  ControlHeader packet = header(kind, question.version);
  packet.to_incarnation = question.from_incarnation;
  packet.channel = at_other_end(question.channel);
  manager_qp_.send(question.from, packet);
}

ControlHeader ControlChannels::header(PacketKind kind, std::uint8_t version) const {
  return {.version = version,
          .kind = kind,
          .speaks = settings_.versions,
          .from = manager_qp_.address(),
          .from_incarnation = incarnation_};
}

}  // namespace railyard::efa
