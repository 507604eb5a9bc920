#include "cm/manager.hpp"

#include <sys/eventfd.h>

namespace vnic::cm {
namespace {

constexpr std::chrono::milliseconds round_time{10};
constexpr std::uint32_t first_free_port = 32768;
constexpr std::uint32_t free_ports = 28000;

}  // namespace

Manager::Manager(Machine& machine)
    : machine_(machine),
      fabric_(machine.fabric),
      wire_(fabric_, "cm", *this),
      chance_(fabric_.settings(), {fabric_.settings().host, max_devices}, fabric_.process()) {}

bool Manager::step() {
  const auto now = machine_.engine.now();
  if (now >= next_round_) {
    next_round_ = now + round_time / 2;
    for (auto& [number, id] : ids_) {
      if (id.device && id.state != State::removed &&
          fabric_.find(*id.device)->life != id.device_life) {
        settle(id, State::removed);
        post(id, Event::device_removal);
      } else if (id.due && now >= *id.due) {
        on_due(id);
      }
    }
  }
  return wire_.poll();
}

std::chrono::nanoseconds Manager::watch(std::chrono::nanoseconds /*idle*/) const {
  return round_time;
}

int Manager::open_channel() {
  Fd channel(eventfd(0, EFD_CLOEXEC), "eventfd");
  channels_[channel.get()];
  return channel.release(Role::cm);
}

void Manager::close_channel(int channel) {
  for (auto next = ids_.begin(); next != ids_.end();) {
    const std::uint32_t number = next->first;
    if (next->second.channel == channel) {
      destroy(next->second);
    }
    next = ids_.upper_bound(number);
  }
  channels_.erase(channel);
}

Id& Manager::create(int channel, std::uint16_t space) {
  Id& id = ids_[++last_id_];
  id.number = last_id_;
  id.channel = channel;
  id.space = space;
  id.own.psn = chance_.below(1 << 24);
  machine_.cm_psns.insert(id.own.psn);
  return id;
}

Id& Manager::find(int channel, std::uint32_t number) {
  const auto found = ids_.find(number);
  require(found != ids_.end(), ENOENT);
  require(found->second.channel == channel);
  return found->second;
}

// NOLINTNEXTLINE(misc-no-recursion): only from a listener to its unread requests
void Manager::destroy(Id& id) {
  say_goodbye(id);
  for (const Pending& pending : withdraw(id)) {
    if (pending.event.id != id.number) {
      destroy(ids_.at(pending.event.id));
    }
  }
  if (id.backlog > 0) {
    for (const Place device : devices_of(id.device)) {
      listener_at(device, id.sidr(), id.port) = 0;
    }
  }
  machine_.cm_psns.erase(machine_.cm_psns.find(id.own.psn));
  ids_.erase(ids_.find(id.number));
}

void Manager::count(Id& id, Place device, Resource resource) {
  auto claim = fabric_.claims().take(device.device, resource, 1 << 16);
  require(claim.has_value(), ENOMEM);
  id.claims.push_back(std::move(*claim));
}

void Manager::attach(Id& id, Place device) {
  count(id, device, Resource::cm_id);
  id.device = device;
  id.hardware = &fabric_.find(device)->hardware;
  id.device_life =
      fabric_.find(device)->life & ~1U;  // if it has just been removed, the life before
}

void Manager::bind(Id& id, std::optional<Place> device, std::uint16_t port) {
  const auto places = devices_of(device);
  const auto take = [&](std::uint32_t number) {
    id.claims.clear();
    id.port = static_cast<std::uint16_t>(number);
    for (const Place place : places) {
      if (auto claim = fabric_.claims().take_number(
              place.device, id.sidr() ? Resource::udp_port : Resource::tcp_port, number)) {
        id.claims.push_back(std::move(*claim));
      }
    }
    return id.claims.size() == places.size();
  };
  bool taken = port != 0 && take(port);
  const std::uint32_t start = chance_.below(free_ports);
  for (std::uint32_t i = 0; port == 0 && !taken && i < free_ports; ++i) {
    taken = take(first_free_port + (start + i) % free_ports);
  }
  if (!taken) {
    id.claims.clear();
    id.port = 0;
  }
  require(taken, EADDRINUSE);
  if (device) {
    attach(id, *device);
  }
  id.state = State::bound;
}

std::vector<Place> Manager::devices_of(std::optional<Place> device) const {
  if (device) {
    return {*device};
  }
  std::vector<Place> all;
  for (Place place{fabric_.settings().host, 0}; fabric_.find(place); ++place.device) {
    all.push_back(place);
  }
  return all;
}

bool Manager::has_address(Place place) const {
  const DeviceState* device = fabric_.find(place);
  return device != nullptr && device->hardware.model == Model::mlx5 && device->hardware.ip &&
         !device->removed();
}

std::atomic<std::uint32_t>& Manager::listener_at(Place place, bool sidr, std::uint16_t port) const {
  return fabric_.host_of(place).listeners.at(place.device)[sidr ? 1 : 0][port];
}

Counters& Manager::counters_of(const Id& id) const { return fabric_.find(id.place())->counters; }

rdma_ucm_event_resp Manager::event_for(const Id& id, Event event, int status) {
  rdma_ucm_event_resp response;
  std::memset(&response, 0, sizeof response);  // all of its union
  response.id = id.number;
  response.event = static_cast<std::uint32_t>(event);
  response.status = static_cast<std::uint32_t>(status);
  return response;
}

void Manager::post(const Id& owner, const rdma_ucm_event_resp& event) {
  if (owner.user != 0) {  // the kernel tells nothing of a request that has not been accepted
    edit(owner.channel, [&](Queue& queue) {
      queue.push_back({owner.number, event});
      queue.back().event.uid = owner.user;
    });
  }
}

void Manager::edit(int channel, const std::function<void(Queue&)>& change) {
  Queue& queue = channels_.at(channel);
  const bool was_empty = queue.empty();
  change(queue);
  if (eventfd_t token = 1; was_empty != queue.empty()) {
    checked(was_empty ? eventfd_write(channel, token) : eventfd_read(channel, &token), "eventfd");
  }
}

Manager::Queue Manager::withdraw(const Id& id) {
  Queue withdrawn;
  const auto owned = [&](const Pending& pending) { return pending.owner == id.number; };
  edit(id.channel, [&](Queue& queue) {
    std::ranges::copy_if(queue, std::back_inserter(withdrawn), owned);
    std::erase_if(queue, owned);
  });
  return withdrawn;
}

}  // namespace vnic::cm
