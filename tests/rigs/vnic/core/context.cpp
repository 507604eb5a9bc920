#include "core/context.hpp"

#include <fcntl.h>

#include <rdma/ib_user_ioctl_verbs.h>

namespace vnic {
namespace {

/// The program's end, and the model's.
std::pair<Fd, std::shared_ptr<Channel>> open_channel(std::size_t event_size) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "pipe2");
  Fd reader(ends[0], "pipe2");
  return {std::move(reader), std::make_shared<Channel>(Fd(ends[1], "pipe2"), event_size)};
}

}  // namespace

Context::Context(Machine& machine, Place place, int file)
    : machine_(machine),
      place_(place),
      device_(*machine.fabric.find(place)),
      file_(file),
      next_key_(static_cast<std::uint64_t>(getpagesize())) {}

void Context::execute(const Command& command) {
  switch (command.opcode()) {
    case IB_USER_VERBS_CMD_DEALLOC_PD:
      remove<Pd>(command.request<ib_uverbs_dealloc_pd>().pd_handle);
      break;
    case IB_USER_VERBS_CMD_DEREG_MR:
      remove<Mr>(command.request<ib_uverbs_dereg_mr>().mr_handle);
      break;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
      create_channel(command);
      break;
    default:
      require(false, EOPNOTSUPP);
  }
}

Region Context::allocate(std::size_t size) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t rounded = std::max(page, (size + page - 1) / page * page);
  require(next_key_ + rounded <= file_size, ENOMEM);
  return {file_, std::exchange(next_key_, next_key_ + rounded), rounded};
}

void Context::trap_calls(std::uint64_t cq) { calls_.trap(*reinterpret_cast<ibv_cq*>(cq)->context); }

void Context::respond_with_context(const Command& command, Bytes driver) {
  auto [events, channel] = open_channel(Channel::async_event);
  async_events_ = channel;
  ib_uverbs_get_context_resp response{};
  response.async_fd = static_cast<std::uint32_t>(events.release(Role::none));
  response.num_comp_vectors = completion_vectors;
  command.respond(response, driver);
}

std::shared_ptr<Channel> Context::find_channel(int fd) const {
  if (fd < 0) {
    return nullptr;
  }
  require(machine_.channels.contains(fd), EBADF);
  return machine_.channels.at(fd);
}

std::uint32_t Context::add(std::shared_ptr<Object> object, std::uint32_t handle) {
  objects_.emplace(handle, std::move(object));
  return handle;
}

ib_uverbs_reg_mr_resp Context::reg_mr(const ib_uverbs_reg_mr& request, Pinned pinned) {
  require(!device_.removed, EIO);
  const std::uint32_t rights =
      request.access_flags & ~std::uint32_t{IB_UVERBS_ACCESS_OPTIONAL_RANGE};
  require((rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) == 0 ||
          (rights & IBV_ACCESS_LOCAL_WRITE) != 0);
  require((rights & ~supported_rights()) == 0, EOPNOTSUPP);
  auto pd = find<Pd>(request.pd_handle);
  auto claim = machine_.fabric.claims().take(place_.device, Resource::mr, device_.hardware.max_mr);
  device_.counters.mrs_refused += claim ? 0 : 1;
  require(claim.has_value(), ENOMEM);

  // 24 bits: the entry, and a byte that tells its uses apart. A key comes round again in the end.
  // That byte is never 0, so no key is the 0x100 that ends an mlx5 receive list.
  const std::uint32_t use = machine_.mr_uses[{place_, claim->number()}]++;
  ib_uverbs_reg_mr_resp response{};
  response.lkey = response.rkey = claim->number() << 8 | (1 + use % 255);
  response.mr_handle = add(std::make_shared<Mr>(std::move(pd), std::move(*claim), response.lkey,
                                                request, std::move(pinned.peer)));
  ++device_.counters.registrations.at(static_cast<std::size_t>(pinned.kind));
  return response;
}

void Context::create_channel(const Command& command) {
  auto [reader, channel] = open_channel(Channel::completion_event);
  machine_.channels[reader.get()] = channel;
  command.respond(ib_uverbs_create_comp_channel_resp{
      .fd = static_cast<std::uint32_t>(reader.release(Role::channel))});
}

}  // namespace vnic
