#include "efa_pmd/manager_qp.hpp"

#include <algorithm>

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

constexpr unsigned packets_each_way = 256;
// A dead peer's packets hold their slots until the device gives up on them.
constexpr unsigned max_in_flight_to_one = 16;
constexpr std::size_t max_queued_packets = 8192;

// A device that raises no completion events is polled by a timer.
constexpr Duration fast_poll = 1ms;
constexpr Duration idle_poll = 10ms;
constexpr Duration fast_poll_period = 100ms;

}  // namespace

Result<MessageQueue> ManagerQp::open_queue(const std::shared_ptr<const Nic>& nic) {
  const MessageQueue::Counts all{std::min(packets_each_way, nic->max_sends),
                                 std::min(packets_each_way, nic->max_receives)};
  return MessageQueue::create(nic, {.device = nic->device, .buffer_size = packet_size}, all, all,
                              manager_qkey);
}

ManagerQp::ManagerQp(EventLoop& loop, std::shared_ptr<const Nic> nic, AddressHandleTable& handles,
                     MessageQueue queue, Callbacks callbacks)
    : loop_(loop),
      nic_(std::move(nic)),
      handles_(handles),
      callbacks_(std::move(callbacks)),
      queue_(std::move(queue)),
      poll_timer_(loop.after({}, [this] { poll(); })) {
  for (const ibv_sge& memory : queue_.sends->take_new()) {
    free_slots_.push_back(&slots_.emplace_back(Slot{verbs::data_of(memory), memory.lkey}));
  }
  if (queue_.srd->fd() >= 0) {
    watch_ = loop.watch(queue_.srd->fd(), EPOLLIN, [this](std::uint32_t) { poll(); });
  }
}

void ManagerQp::send(const ManagerAddress& to, const ControlHeader& packet, Bytes body) {
  if (packets_ == max_queued_packets || nic_->defunct) {
    return;
  }
  Outbox& outbox = outboxes_[to.gid];
  if (!outbox.claim) {
    outbox.claim.emplace(
        handles_, to.gid,
        AddressHandleTable::Claim::Callbacks{
            [this, gid = to.gid](const Status& answer) { on_answer(gid, answer); }});
    outbox.claim->request();
  }
  ControlPacket queued{to.queue, packet, {body.begin(), body.end()}};
  const auto same = std::ranges::find_if(outbox.packets, [&packet](const ControlPacket& other) {
    return other.packet.channel == packet.channel && other.packet.kind == packet.kind;
  });
  if (same != outbox.packets.end()) {
    *same = std::move(queued);
  } else {
    outbox.packets.push_back(std::move(queued));
    ++packets_;
  }
  post_soon();
}

bool ManagerQp::lacks_handle_for(const Gid& gid) const {
  const auto found = outboxes_.find(gid);
  return found != outboxes_.end() && !found->second.claim->handle();
}

void ManagerQp::on_answer(const Gid& gid, const Status& answer) {
  if (!answer) {
    const auto packets = std::exchange(outboxes_.at(gid).packets, {});
    packets_ -= packets.size();
    for (const ControlPacket& queued : packets) {
      callbacks_.on_failure(queued.packet.channel, answer.error());
    }
  }
  post_soon();
}

void ManagerQp::post_soon() {
  if (!std::exchange(will_post_, true)) {
    post_timer_ = loop_.after({}, [this] { post_packets(); });
  }
}

void ManagerQp::post_packets() {
  will_post_ = false;
  for (auto place = outboxes_.begin(); place != outboxes_.end();) {
    auto& [gid, outbox] = *place;
    // Half of the slots are kept for devices that hold none, so that silent ones cannot take all.
    while (!outbox.packets.empty() && outbox.in_flight < max_in_flight_to_one &&
           free_slots_.size() > (outbox.in_flight == 0 ? 0 : slots_.size() / 2) &&
           outbox.claim->request()) {
      post_first(gid, outbox);
    }
    place =
        outbox.packets.empty() && outbox.in_flight == 0 ? outboxes_.erase(place) : std::next(place);
  }
}

void ManagerQp::post_first(const Gid& gid, Outbox& outbox) {
  const ControlPacket& queued = outbox.packets.front();
  Slot& slot = *free_slots_.back();
  slot.gid = gid;
  slot.channel = queued.packet.channel;
  store(slot.data, queued.packet);
  copy_bytes(slot.data + sizeof(ControlHeader), queued.body);
  Srd& srd = *queue_.srd;
  srd.begin_batch();
  srd.add_send(reinterpret_cast<std::uintptr_t>(&slot), {outbox.claim->handle().get(), queued.to},
               0, {slot.data, sizeof(ControlHeader) + queued.body.size()}, slot.lkey);
  if (srd.end_batch() == 0) {
    free_slots_.pop_back();
    ++outbox.in_flight;
  }
  outbox.packets.pop_front();
  --packets_;
  if (srd.fd() < 0 && std::exchange(last_traffic_, loop_.now()) + fast_poll_period < loop_.now()) {
    poll_timer_ = loop_.after(fast_poll, [this] { poll(); });
  }
}

void ManagerQp::poll() {
  queue_.srd->arm();
  if (nic_->defunct) {
    watch_.reset();
    return;
  }
  Completions room;
  const auto completions = queue_.srd->poll(room);
  for (const Completion& completion : completions) {
    if (is_local(completion.error) && !queue_.srd->works()) {
      nic_->defunct = true;
    }
    if ((completion.id & receive_flag) != 0) {
      on_received(queue_.received(completion));
      queue_.give_back(completion);
    } else {
      on_sent(completion);
    }
  }
  queue_.repost();
  if (!completions.empty()) {
    // Poll again, until a poll after arming finds nothing.
    last_traffic_ = loop_.now();
    poll_timer_ = loop_.after({}, [this] { poll(); });
  } else if (queue_.srd->fd() < 0) {
    const bool fast = loop_.now() < last_traffic_ + fast_poll_period;
    poll_timer_ = loop_.after(fast ? fast_poll : idle_poll, [this] { poll(); });
  }
}

void ManagerQp::on_sent(const Completion& completion) {
  Slot& slot = *reinterpret_cast<Slot*>(completion.id);
  free_slots_.push_back(&slot);
  --outboxes_.at(slot.gid).in_flight;
  post_soon();
  callbacks_.on_completion(slot.channel, completion.error);
  if (completion.error != VendorError::none && completion.error != VendorError::not_ready) {
    callbacks_.on_failure(slot.channel, explain(completion.error, *nic_, slot.gid));
  }
}

void ManagerQp::on_received(Bytes bytes) const {
  Decoder decoder(bytes);
  const auto packet = decoder.get<ControlHeader>();
  if (decoder.ok() && packet.magic == packet_magic) {
    callbacks_.on_packet(packet, decoder.rest());
  }
}

}  // namespace railyard::efa
