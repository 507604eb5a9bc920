#include "core/objects.hpp"

#include <fcntl.h>

namespace vnic {

std::optional<std::span<std::byte>> Pd::translate(std::uint32_t key, std::uint64_t address,
                                                  std::uint64_t length,
                                                  std::uint32_t rights) const {
  const auto found = grants_.find(key);
  if (found == grants_.end()) {
    return std::nullopt;
  }
  const Grant& grant = found->second;
  const std::uint64_t offset = address - grant.address;
  if ((rights & ~grant.rights) != 0 || offset > grant.length || length > grant.length - offset ||
      (grant.peer && !grant.peer->reachable())) {
    return std::nullopt;
  }
  if (rights == 0 && length > 0) {
    note_read(key);  // Only a work request's source needs no right.
  }
  return std::span(grant.memory + offset, length);
}

void Pd::note_read(std::uint32_t key) const {
  if (PeerMapping* const peer = grants_.at(key).peer) {
    peer->note_read();
  }
}

void Pd::store(std::span<std::byte> memory, Bytes bytes) const {
  if (const auto after = peers_.upper_bound(memory.data()); after != peers_.begin()) {
    const Grant& grant = *std::prev(after)->second;
    if (const auto offset = static_cast<std::size_t>(memory.data() - grant.memory);
        offset < grant.length) {
      grant.peer->write(offset, bytes);
      return;
    }
  }
  std::ranges::copy(bytes, memory.begin());
}

Mr::Mr(std::shared_ptr<Pd> pd, Claims::Claim claim, Claims::Pages pages, std::uint32_t key,
       const ib_uverbs_reg_mr& request, std::unique_ptr<PeerMapping> peer)
    : pd_(std::move(pd)),
      claim_(std::move(claim)),
      pages_(std::move(pages)),
      key_(key),
      peer_(std::move(peer)) {
  pd_->grants_[key] = {
      .memory = peer_ ? peer_->data() : reinterpret_cast<std::byte*>(request.start),
      .address = request.hca_va,
      .length = request.length,
      .rights = request.access_flags,
      .peer = peer_.get()};
  if (peer_) {
    peer_->nic = pd_.get();
    pd_->peers_[peer_->data()] = &pd_->grants_[key];
  }
}

Mr::~Mr() {
  if (peer_) {
    pd_->peers_.erase(peer_->data());
  }
  pd_->grants_.erase(key_);
}

Channel::Channel(Fd writer, std::size_t event_size)
    : writer_(std::move(writer)),
      reader_(open(writer_->path().c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "channel"),
      event_size_(event_size) {
  checked(fcntl(writer_->get(), F_SETFL, O_NONBLOCK), "fcntl");
}

bool Channel::post(std::uint64_t object, std::uint32_t type) {
  const ib_uverbs_async_event_desc event{.element = object, .event_type = type, .reserved = 0};
  return writer_ && write(writer_->get(), &event, event_size_) > 0;
}

std::uint32_t Channel::withdraw(std::uint64_t object) {
  std::vector<ib_uverbs_async_event_desc> unread;
  for (ib_uverbs_async_event_desc event{}; read(reader_.get(), &event, event_size_) > 0;) {
    unread.push_back(event);
  }
  const auto withdrawn =
      std::erase_if(unread, [object](const auto& event) { return event.element == object; });
  const Fd writer(open(reader_.path().c_str(), O_WRONLY | O_CLOEXEC), "channel");  // if it hung up
  for (const auto& event : unread) {
    checked(write(writer.get(), &event, event_size_), "channel");
  }
  return static_cast<std::uint32_t>(withdrawn);
}

}  // namespace vnic
