#include "efa_pmd/manager.hpp"

#include "base/random.hpp"
#include "efa_pmd/nids.hpp"
#include "efa_pmd/port.hpp"
#include "efa_pmd/rail.hpp"

namespace railyard::efa {
namespace {

constexpr auto leave_check_interval = std::chrono::milliseconds(100);

}  // namespace

/// The handshake's carrier is the control channel that the lane then keeps.
class Manager::Carrier final : public pmd::Carrier {
 public:
  Carrier(pmd::Request& request, Manager& manager, const Metadata& peer)
      : pmd::Carrier(request), manager_(manager), peer_(peer) {}
  ~Carrier() override { control_->give_up(); }

  Status start() override {
    control_->connect(manager_.channels_, peer_, request_);
    return {};
  }

 private:
  Manager& manager_;
  Metadata peer_;
  std::shared_ptr<LaneControl> control_ = manager_.add_control(peer_.manager.gid);
};

Manager::Manager(pmd::RailContext& context, std::shared_ptr<const Nic> nic, MessageQueue queue,
                 unsigned max_handles)
    : context_(context),
      nic_(std::move(nic)),
      handles_(context.loop, nic_, max_handles),
      channels_(context.loop, nic_, handles_, std::move(queue), {context.connect_timeout},
                [this](ControlChannel::Ref channel, MessageType type, Decoder fields) {
                  on_incoming(std::move(channel), type, fields);
                }),
      quarantine_(context.loop, channels_),
      control_parts_{context.loop, *nic_, handles_, quarantine_,
                     [this](std::uint32_t token) { controls_.erase(token); }} {}

void Manager::retire(std::shared_ptr<Manager> self) {
  self->handshakes_ = nullptr;
  self->quarantine_.stop();
  if (self->is_needed()) {
    pmd::RailContext& context = self->context_;
    context.linger(leave_check_interval, [kept = std::move(self)] { return kept->is_needed(); });
  }
}

bool Manager::is_needed() const {
  return !controls_.empty() || !tunnels_.empty() || channels_.busy();
}

void Manager::abandon() {
  quarantine_.stop();
  channels_.end_all(defunct_error(*nic_));
}

std::shared_ptr<LaneControl> Manager::add_control(const Gid& peer) {
  std::uint32_t token = random_value<std::uint32_t>() & ~read_request_flag;
  while (controls_.contains(token)) {
    token += 2;
  }
  return controls_[token] = std::make_shared<LaneControl>(control_parts_, token, peer);
}

Tunnel& Manager::add_tunnel() {
  auto tunnel =
      std::make_unique<Tunnel>(context_.loop, [this](Tunnel& over) { tunnels_.erase(&over); });
  Tunnel& added = *tunnel;
  tunnels_[&added] = std::move(tunnel);
  return added;
}

Status Manager::add_carrier(pmd::Request& request, const Metadata& peer) {
  return request.add_carrier<Carrier>(*this, peer);
}

void Manager::open_stream(const ManagerAddress& peer, Function<void(Result<Fd>)> on_open) {
  add_tunnel().dial(channels_, peer, std::move(on_open));
}

void Manager::on_incoming(ControlChannel::Ref channel, MessageType type, Decoder fields) {
  const auto& on_stream = context_.state<Hooks>().on_stream;
  if (type == MessageType::lane_query) {
    const bool present = controls_.contains(fields.get<std::uint32_t>());
    channel->send(present ? MessageType::lane_present : MessageType::lane_absent);
  } else if (type != MessageType::stream) {
    const Bytes request = type == MessageType::request ? fields.rest() : Bytes();
    if (const Status accepted = accept(channel, request); !accepted) {
      channel->send(MessageType::answer, pmd::encode_refusal(accepted.error()));
    }
  } else if (handshakes_ == nullptr || !on_stream) {
    channel->send(MessageType::end);
  } else {
    const auto origin = large_nid(handshakes_->rail().describe().nid.net, channel->peer());
    Tunnel& tunnel = add_tunnel();
    if (auto socket = tunnel.accept(std::move(channel))) {
      on_stream(std::move(*socket), origin ? origin->to_string() : nic_->name);
    } else {
      tunnels_.erase(&tunnel);
    }
  }
}

/// A lane takes the channel.
Status Manager::accept(ControlChannel::Ref& channel, Bytes request) {
  const auto offer = pmd::decode_offer<LaneOffer>(request);
  if (!offer || handshakes_ == nullptr) {
    return offer.error_or({Errc::unreachable, "the peer's rail has been removed"});
  }
  return handshakes_->accept(offer->ticket, [&](const pmd::Admission& admission) {
    const auto control = add_control(channel->peer().gid);
    return control->accept(std::move(channel), offer->terms, static_cast<Port&>(*admission.port),
                           admission.ticket);
  });
}

}  // namespace railyard::efa
