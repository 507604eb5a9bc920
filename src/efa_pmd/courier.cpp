#include "efa_pmd/courier.hpp"

#include <algorithm>

namespace railyard::efa {
namespace {

using namespace std::chrono_literals;

constexpr unsigned packets_each_way = 256;
// A dead peer's packets hold their places until the device gives up on them.
constexpr unsigned most_in_flight_to_one = 16;
constexpr std::size_t most_letters = 8192;

// For a device that raises no events.
constexpr Duration brisk_poll = 1ms;
constexpr Duration idle_poll = 10ms;
constexpr Duration brisk_for = 100ms;

Buffers::Shape manager_shape(const Nic& nic) {
  return {std::min(packets_each_way, nic.most_sends), std::min(packets_each_way, nic.most_receives),
          packet_size};
}

}  // namespace

Result<MessageQueue> Courier::open_queue(const std::shared_ptr<const Nic>& nic) {
  return MessageQueue::create(nic, manager_shape(*nic), manager_qkey);
}

Courier::Courier(EventLoop& loop, std::shared_ptr<const Nic> nic, HandleTable& handles,
                 MessageQueue queue, Callbacks callbacks)
    : loop_(loop),
      nic_(std::move(nic)),
      handles_(handles),
      callbacks_(std::move(callbacks)),
      queue_(std::move(queue)),
      slots_(manager_shape(*nic_).sends),
      poll_timer_(loop.after({}, [this] { poll(); })) {
  for (unsigned index = 0; index < slots_.size(); ++index) {
    slots_[index].data = queue_.buffers->send_buffer(index);
    free_slots_.push_back(&slots_[index]);
  }
  if (queue_.srd->fd() >= 0) {
    watch_ = loop.watch(queue_.srd->fd(), EPOLLIN, [this](std::uint32_t) { poll(); });
  }
}

void Courier::send(const Station& to, const Packet& packet, Bytes body) {
  if (letters_ == most_letters) {
    return;
  }
  Outbox& outbox = outboxes_[to.gid];
  if (!outbox.claim) {
    outbox.claim.emplace(handles_, to.gid,
                         HandleTable::Claim::Callbacks{[this, gid = to.gid](const Status& answer) {
                           on_answer(gid, answer);
                         }});
    outbox.claim->request();
  }
  Letter letter{to.queue, packet, {body.begin(), body.end()}};
  const auto same = std::ranges::find_if(outbox.letters, [&packet](const Letter& other) {
    return other.packet.dialogue == packet.dialogue && other.packet.kind == packet.kind;
  });
  if (same != outbox.letters.end()) {
    *same = std::move(letter);
  } else {
    outbox.letters.push_back(std::move(letter));
    ++letters_;
  }
  post_soon();
}

bool Courier::lacks_handle_for(const Gid& gid) const {
  const auto found = outboxes_.find(gid);
  return found != outboxes_.end() && !found->second.claim->handle();
}

void Courier::on_answer(const Gid& gid, const Status& answer) {
  if (!answer) {
    const auto letters = std::exchange(outboxes_.at(gid).letters, {});
    letters_ -= letters.size();
    for (const Letter& letter : letters) {
      callbacks_.on_failure(letter.packet.dialogue, answer.error());
    }
  }
  post_soon();
}

void Courier::post_soon() {
  if (!std::exchange(will_post_, true)) {
    post_timer_ = loop_.after({}, [this] { post_letters(); });
  }
}

void Courier::post_letters() {
  will_post_ = false;
  for (auto place = outboxes_.begin(); place != outboxes_.end();) {
    auto& [gid, outbox] = *place;
    // Half of the places are for devices that have none, so that silent ones cannot take them all.
    while (!outbox.letters.empty() && outbox.in_flight < most_in_flight_to_one &&
           free_slots_.size() > (outbox.in_flight == 0 ? 0 : slots_.size() / 2) &&
           outbox.claim->request()) {
      post_first(gid, outbox);
    }
    place =
        outbox.letters.empty() && outbox.in_flight == 0 ? outboxes_.erase(place) : std::next(place);
  }
}

void Courier::post_first(const Gid& gid, Outbox& outbox) {
  const Letter& letter = outbox.letters.front();
  Slot& slot = *free_slots_.back();
  slot.gid = gid;
  slot.dialogue = letter.packet.dialogue;
  store(slot.data, letter.packet);
  copy_bytes(slot.data + sizeof(Packet), letter.body);
  Srd& srd = *queue_.srd;
  srd.begin_batch();
  srd.add_send(reinterpret_cast<std::uintptr_t>(&slot), {outbox.claim->handle().get(), letter.to},
               0, {slot.data, sizeof(Packet) + letter.body.size()}, queue_.buffers->lkey());
  if (srd.end_batch() == 0) {
    free_slots_.pop_back();
    ++outbox.in_flight;
  }
  outbox.letters.pop_front();
  --letters_;
  if (srd.fd() < 0 && std::exchange(last_traffic_, loop_.now()) + brisk_for < loop_.now()) {
    poll_timer_ = loop_.after(brisk_poll, [this] { poll(); });
  }
}

void Courier::poll() {
  queue_.srd->arm();
  Completions room;
  const auto completions = queue_.srd->poll(room);
  for (const Completion& completion : completions) {
    if ((completion.id & receive_flag) != 0) {
      on_received(queue_.buffers->received(completion));
      queue_.buffers->give_back(completion);
    } else {
      on_sent(completion);
    }
  }
  queue_.buffers->repost(*queue_.srd);
  if (!completions.empty()) {
    // Until a look after arming finds nothing.
    last_traffic_ = loop_.now();
    poll_timer_ = loop_.after({}, [this] { poll(); });
  } else if (queue_.srd->fd() < 0) {
    const bool brisk = loop_.now() < last_traffic_ + brisk_for;
    poll_timer_ = loop_.after(brisk ? brisk_poll : idle_poll, [this] { poll(); });
  }
}

void Courier::on_sent(const Completion& completion) {
  Slot& slot = *reinterpret_cast<Slot*>(completion.id);
  free_slots_.push_back(&slot);
  --outboxes_.at(slot.gid).in_flight;
  post_soon();
  if (completion.error != VendorError::none && completion.error != VendorError::not_ready) {
    callbacks_.on_failure(slot.dialogue, explain(completion.error, *nic_, slot.gid));
  }
}

void Courier::on_received(Bytes bytes) const {
  Decoder decoder(bytes);
  const auto packet = decoder.get<Packet>();
  if (decoder.ok() && packet.magic == packet_magic) {
    callbacks_.on_packet(packet, decoder.rest());
  }
}

}  // namespace railyard::efa
