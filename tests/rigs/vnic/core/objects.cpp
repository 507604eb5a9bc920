#include "core/objects.hpp"

#include <fcntl.h>

#include <infiniband/verbs.h>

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
  if ((rights & ~grant.rights) != 0 || offset > grant.length || length > grant.length - offset) {
    return std::nullopt;
  }
  return std::span(grant.memory + offset, length);
}

void Mr::pin(const ib_uverbs_reg_mr& request) {
  const auto page = static_cast<std::uint64_t>(getpagesize());
  require(request.length > 0 && request.start + request.length > request.start);
  require(request.start % page == request.hca_va % page);
  const bool writable = (request.access_flags & IBV_ACCESS_LOCAL_WRITE) != 0;
  const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  auto* first = reinterpret_cast<void*>(request.start / page * page);
  if (madvise(first, 0, advice) == 0) {  // Linux 5.14 or later
    require(madvise(first, request.start % page + request.length, advice) == 0, EFAULT);
  }
}

Mr::Mr(std::shared_ptr<Pd> pd, Claims::Claim claim, std::uint32_t key,
       const ib_uverbs_reg_mr& request)
    : pd_(std::move(pd)), claim_(std::move(claim)), key_(key) {
  pd_->grants_[key] = {.memory = reinterpret_cast<std::byte*>(request.start),
                       .address = request.hca_va,
                       .length = request.length,
                       .rights = request.access_flags};
}

Mr::~Mr() { pd_->grants_.erase(key_); }

Channel::Channel(Fd writer, std::size_t event_size)
    : writer_(std::move(writer)),
      reader_(open(writer_.path().c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "channel"),
      event_size_(event_size) {
  checked(fcntl(writer_.get(), F_SETFL, O_NONBLOCK), "fcntl");
}

bool Channel::post(std::uint64_t object, std::uint32_t type) {
  const ib_uverbs_async_event_desc event{.element = object, .event_type = type, .reserved = 0};
  return write(writer_.get(), &event, event_size_) > 0;
}

std::uint32_t Channel::withdraw(std::uint64_t object) {
  std::vector<ib_uverbs_async_event_desc> unread;
  for (ib_uverbs_async_event_desc event{}; read(reader_.get(), &event, event_size_) > 0;) {
    unread.push_back(event);
  }
  const auto withdrawn =
      std::erase_if(unread, [object](const auto& event) { return event.element == object; });
  for (const auto& event : unread) {
    post(event.element, event.event_type);
  }
  return static_cast<std::uint32_t>(withdrawn);
}

}  // namespace vnic
