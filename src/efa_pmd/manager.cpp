#include "efa_pmd/manager.hpp"

#include "base/random.hpp"
#include "efa_pmd/nids.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

constexpr auto leave_check_interval = std::chrono::milliseconds(100);

class LaneAttempt final : public pmd::Attempt {
 public:
  explicit LaneAttempt(const std::shared_ptr<LaneControl>& control) : control_(control) {}
  ~LaneAttempt() override {
    if (const auto control = control_.lock()) {
      control->give_up();
    }
  }

 private:
  std::weak_ptr<LaneControl> control_;
};

}  // namespace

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
  Manager& manager = *self;
  manager.rail_ = nullptr;
  manager.quarantine_.stop();
  if (!manager.controls_.empty() || !manager.tunnels_.empty() || manager.channels_.busy()) {
    manager.context_.leftovers.push_back(std::move(self));
    manager.leave_when_done();
  }
}

void Manager::abandon() {
  quarantine_.stop();
  channels_.end_all(defunct_error(*nic_));
}

void Manager::leave_when_done() {
  leave_timer_ = context_.loop.after(leave_check_interval, [this] {
    if (!controls_.empty() || !tunnels_.empty() || channels_.busy()) {
      leave_when_done();
    } else {
      context_.leftovers.remove_if([self = this](const auto& kept) { return kept.get() == self; });
    }
  });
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

std::unique_ptr<pmd::Attempt> Manager::connect(const Metadata& peer, std::shared_ptr<Port> port,
                                               Bytes ticket,
                                               Function<void(Result<pmd::Connection>)> on_done) {
  const auto control = add_control(peer.manager.gid);
  control->connect(channels_, peer, std::move(port), ticket, std::move(on_done));
  return std::make_unique<LaneAttempt>(control);
}

void Manager::open_stream(const ManagerAddress& peer, Function<void(Result<Fd>)> on_open) {
  add_tunnel().dial(channels_, peer, std::move(on_open));
}

void Manager::on_incoming(ControlChannel::Ref channel, MessageType type, Decoder fields) {
  if (type == MessageType::lane_query) {
    const bool present = controls_.contains(fields.get<std::uint32_t>());
    channel->send(present ? MessageType::lane_present : MessageType::lane_absent);
  } else if (type != MessageType::stream) {
    admit(std::move(channel), type == MessageType::request ? fields : Decoder({}));
  } else if (rail_ == nullptr || !context_.on_stream) {
    channel->send(MessageType::end);
  } else {
    const auto origin = large_nid(rail_->describe().nid.net, channel->peer());
    Tunnel& tunnel = add_tunnel();
    if (auto socket = tunnel.accept(std::move(channel))) {
      context_.on_stream(std::move(*socket), origin ? origin->to_string() : nic_->name);
    } else {
      tunnels_.erase(&tunnel);
    }
  }
}

void Manager::admit(ControlChannel::Ref channel, Decoder fields) {
  const auto offer = read_offer(fields);
  if (!offer || rail_ == nullptr) {
    refuse(*channel, offer ? Error(Errc::unreachable, "the peer's rail has been removed")
                           : Error(Errc::protocol, "the request for an EFA lane is malformed"));
    return;
  }
  const auto admission = context_.admit(*rail_, fields.rest());
  if (!admission) {
    refuse(*channel, admission.error());
    return;
  }
  const auto control = add_control(channel->peer().gid);
  admission->on_lane(control->accept(std::move(channel), *offer,
                                     static_cast<Port&>(*admission->port), admission->ticket));
}

}  // namespace railyard::efa
