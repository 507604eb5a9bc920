#include "core/context.hpp"

#include <fcntl.h>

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
      life_(device_.life & ~1U),  // if it has just been removed, the life before
      claim_(machine.fabric.claims().take(place.device, Resource::context, 1 << 16)),
      posted_writes_(
          machine.posted_writes
              .try_emplace(place, machine.engine, machine.fabric.settings(), place, device_)
              .first->second),
      file_(file),
      next_key_(static_cast<std::uint64_t>(getpagesize())) {}

void Context::execute(const Command& command) {
  switch (command.opcode()) {
    case IB_USER_VERBS_CMD_DEALLOC_PD:
      remove<Pd>(command.request<ib_uverbs_dealloc_pd>().pd_handle);
      break;
    case IB_USER_VERBS_CMD_DEREG_MR:
      posted_writes_.flush_all();
      remove<Mr>(command.request<ib_uverbs_dereg_mr>().mr_handle);
      break;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
      create_channel(command);
      break;
    default:
      require(false, EOPNOTSUPP);
  }
}

void Context::require_device(const Command& command) const {
  constexpr auto destroying = std::to_array<std::uint32_t>(
      {IB_USER_VERBS_CMD_DESTROY_QP, IB_USER_VERBS_CMD_DESTROY_SRQ, IB_USER_VERBS_CMD_DESTROY_CQ,
       IB_USER_VERBS_CMD_DESTROY_AH, IB_USER_VERBS_CMD_DEREG_MR, IB_USER_VERBS_CMD_DEALLOC_PD,
       IB_USER_VERBS_CMD_CLOSE_XRCD});
  require(!has_lost_device() || std::ranges::count(destroying, command.opcode()) > 0,
          error_when_lost());
}

void Context::hang_up_channels() {
  for (const auto& known : channels_) {
    if (const auto channel = known.lock()) {
      channel->hang_up();
    }
  }
}

Region Context::allocate(std::size_t size) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t rounded = std::max(page, (size + page - 1) / page * page);
  require(next_key_ + rounded <= file_size, ENOMEM);
  return {file_, std::exchange(next_key_, next_key_ + rounded), rounded};
}

void Context::trap_calls(std::uint64_t cq) { calls_.trap(*reinterpret_cast<ibv_cq*>(cq)->context); }

void Context::get_context(const Method& method) {
  require(!has_lost_device(), error_when_lost());
  describe_context(method);
  method.output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, completion_vectors);
  method.output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT,
                std::uint64_t{IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS});
}

void Context::open_async_events(const Method& method) {
  auto [events, channel] = open_channel(Channel::async_event);
  async_events_ = channel;
  channels_.push_back(channel);
  method.output_handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE,
                       static_cast<std::uint32_t>(events.release(Role::none)));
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
  require(!has_lost_device(), error_when_lost());
  const Hardware& hardware = device_.hardware;
  const std::uint32_t rights =
      request.access_flags & ~std::uint32_t{IB_UVERBS_ACCESS_OPTIONAL_RANGE};
  require((rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) == 0 ||
          (rights & IBV_ACCESS_LOCAL_WRITE) != 0);
  require((rights & ~supported_rights()) == 0, EOPNOTSUPP);
  const bool relaxed = (request.access_flags & IB_UVERBS_ACCESS_RELAXED_ORDERING) != 0;
  require(relaxed || !hardware.relaxed_only, EOPNOTSUPP);
  require((rights & IBV_ACCESS_REMOTE_WRITE) == 0 || pinned.pages <= hardware.max_writable_pages);
  require(request.length <= hardware.max_mr_size);
  auto pd = find<Pd>(request.pd_handle);
  Claims& claims = machine_.fabric.claims();
  auto claim = claims.take(place_.device, Resource::mr, hardware.max_mr);
  auto pages =
      claims.take_pages(place_.device, machine_.fabric.process(), pinned.pages, hardware.max_pages);
  device_.counters.mrs_refused += claim && pages ? 0 : 1;
  require(claim && pages, ENOMEM);

  // 24 bits: the entry, and a byte that tells its uses apart. A key comes round again in the end.
  // That byte is never 0, so no key is the 0x100 that ends an mlx5 receive list.
  const std::uint32_t use = machine_.mr_uses[{place_, claim->number()}]++;
  ib_uverbs_reg_mr_resp response{};
  response.lkey = response.rkey = claim->number() << 8 | (1 + use % 255);
  response.mr_handle = add(std::make_shared<Mr>(std::move(pd), std::move(*claim), std::move(*pages),
                                                response.lkey, request, std::move(pinned.peer)));
  ++device_.counters.registrations.at(static_cast<std::size_t>(pinned.kind));
  device_.counters.relaxed_registrations += relaxed ? 1 : 0;
  device_.counters.pages_registered += pinned.pages;
  return response;
}

void Context::create_channel(const Command& command) {
  auto [reader, channel] = open_channel(Channel::completion_event);
  machine_.channels[reader.get()] = channel;
  channels_.push_back(channel);
  command.respond(ib_uverbs_create_comp_channel_resp{
      .fd = static_cast<std::uint32_t>(reader.release(Role::channel))});
}

}  // namespace vnic
