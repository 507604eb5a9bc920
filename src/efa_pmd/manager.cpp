#include "efa_pmd/manager.hpp"

#include "base/random.hpp"
#include "efa_pmd/names.hpp"
#include "efa_pmd/port.hpp"

namespace railyard::efa {
namespace {

constexpr auto leave_check_interval = std::chrono::milliseconds(100);

class LaneAttempt final : public pmd::Attempt {
 public:
  explicit LaneAttempt(const std::shared_ptr<Link>& link) : link_(link) {}
  ~LaneAttempt() override {
    if (const auto link = link_.lock()) {
      link->give_up();
    }
  }

 private:
  std::weak_ptr<Link> link_;
};

}  // namespace

Manager::Manager(pmd::RailContext& context, std::shared_ptr<const Nic> nic, MessageQueue queue,
                 unsigned most_handles)
    : context_(context),
      nic_(std::move(nic)),
      handles_(context.loop, nic_, most_handles),
      dialogues_(context.loop, nic_, handles_, std::move(queue), {context.connect_timeout},
                 [this](Dialogue::Ref dialogue, Word word, Decoder fields) {
                   on_visitor(std::move(dialogue), word, fields);
                 }),
      link_parts_{context.loop, *nic_, handles_,
                  [this](std::uint32_t token) { links_.erase(token); }} {}

void Manager::retire(std::shared_ptr<Manager> self) {
  Manager& manager = *self;
  manager.rail_ = nullptr;
  if (!manager.links_.empty() || !manager.tunnels_.empty() || manager.dialogues_.busy()) {
    manager.context_.leftovers.push_back(std::move(self));
    manager.leave_when_done();
  }
}

void Manager::leave_when_done() {
  leave_timer_ = context_.loop.after(leave_check_interval, [this] {
    if (!links_.empty() || !tunnels_.empty() || dialogues_.busy()) {
      leave_when_done();
    } else {
      context_.leftovers.remove_if([self = this](const auto& kept) { return kept.get() == self; });
    }
  });
}

std::shared_ptr<Link> Manager::add_link(const Gid& peer) {
  std::uint32_t token = random_value<std::uint32_t>() & ~errand_flag;
  while (links_.contains(token)) {
    token += 2;
  }
  return links_[token] = std::make_shared<Link>(link_parts_, token, peer);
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
  const auto link = add_link(peer.manager.gid);
  link->connect(dialogues_, peer, std::move(port), ticket, std::move(on_done));
  return std::make_unique<LaneAttempt>(link);
}

void Manager::open_stream(const Station& peer, Function<void(Result<Fd>)> on_open) {
  add_tunnel().dial(dialogues_, peer, std::move(on_open));
}

void Manager::on_visitor(Dialogue::Ref dialogue, Word word, Decoder fields) {
  if (word != Word::stream) {
    admit(std::move(dialogue), word == Word::request ? fields : Decoder({}));
  } else if (rail_ == nullptr || !context_.on_stream) {
    dialogue->send(Word::end);
  } else {
    const auto origin = large_nid(rail_->describe().nid.net, dialogue->peer());
    Tunnel& tunnel = add_tunnel();
    if (auto socket = tunnel.accept(std::move(dialogue))) {
      context_.on_stream(std::move(*socket), origin ? origin->to_string() : nic_->name);
    } else {
      tunnels_.erase(&tunnel);
    }
  }
}

void Manager::admit(Dialogue::Ref dialogue, Decoder fields) {
  const auto offer = read_offer(fields);
  if (!offer || rail_ == nullptr) {
    refuse(*dialogue, offer ? Error(Errc::unreachable, "the peer's rail has been removed")
                            : Error(Errc::protocol, "the request for an EFA lane is malformed"));
    return;
  }
  const auto admission = context_.admit(*rail_, fields.rest());
  if (!admission) {
    refuse(*dialogue, admission.error());
    return;
  }
  const auto link = add_link(dialogue->peer().gid);
  admission->on_lane(link->accept(std::move(dialogue), *offer, static_cast<Port&>(*admission->port),
                                  admission->ticket));
}

}  // namespace railyard::efa
