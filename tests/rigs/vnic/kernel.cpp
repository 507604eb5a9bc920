#include "kernel.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <charconv>
#include <string_view>
#include <thread>

#include "cm/manager.hpp"
#include "efa/context.hpp"
#include "mlx5/context.hpp"

namespace vnic::kernel {
namespace {

struct Process {
  explicit Process(Settings settings) : machine(std::move(settings)) {}

  template <class T>
  T& started(std::optional<T>& transport) {
    if (!transport) {
      machine.engine.add(transport.emplace(machine));
    }
    return *transport;
  }

  pid_t id = getpid();
  Machine machine;
  std::optional<efa::Srd> srd;
  std::optional<mlx5::Adapters> adapters;
  std::optional<cm::Manager> manager;
  std::map<int, std::unique_ptr<Context>> contexts;
};

/// Made when a device is first opened, and never destroyed: its thread outlives main().
constinit Process* process = nullptr;
constinit std::mutex creation;

// A child must not keep its parent's sockets open, or the parent's death would go unnoticed. It
// starts afresh if it opens a device.
void leave_parent() {
  for (int fd = 0; std::cmp_less(fd, roles.size()); ++fd) {
    const Role role = role_of(fd);
    if (role == Role::device || role == Role::cm) {
      set_role(fd, Role::inherited_device);
    } else if (role == Role::internal || role == Role::channel) {
      set_role(fd, Role::none);
    }
    if (role == Role::internal) {
      close(fd);
    }
  }
  Trap::forget_engine();
  process = nullptr;
}

Process& this_process() {
  const std::scoped_lock lock(creation);
  if (!process) {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, leave_parent);
    process = new Process(*Settings::from_environment());
  }
  return *process;
}

template <class Call>
auto as_system_call(Call call) -> decltype(call()) {
  const Unseen unseen;
  try {
    return call();
  } catch (const std::system_error& refusal) {
    errno = refusal.code().value();
    return -1;
  }
}

// Waits for an event without the lock.
void execute_cm(int fd, Bytes written) {
  for (;;) {
    {
      Engine& engine = process->machine.engine;
      const Engine::Lock lock(engine);
      const bool worked = engine.step();
      if (worked) {
        engine.on_doorbell();
      }
      if (process->started(process->manager).execute(fd, written)) {
        return;
      }
    }
    require((fcntl(fd, F_GETFL) & O_NONBLOCK) == 0, EAGAIN);
    pollfd channel{fd, POLLIN, 0};
    poll(&channel, 1, -1);
  }
}

template <class Action>
auto in_context(int fd, Action action) {
  Engine& engine = process->machine.engine;
  const Engine::Lock lock(engine);
  if (engine.step()) {  // a doorbell that was rung before the command is seen before it
    engine.on_doorbell();
  }
  return action(*process->contexts.at(fd));
}

// A command times out when it seeks a neighbour in vain. That takes a second, without the lock.
void execute_verb(int fd, const Command& command) try {
  in_context(fd, [&](Context& context) { context.execute(command); });
} catch (const std::system_error& refusal) {
  if (refusal.code().value() == ETIMEDOUT) {
    std::this_thread::sleep_for(std::min<std::chrono::milliseconds>(
        std::chrono::seconds(1), process->machine.fabric.settings().timeout));
  }
  throw;
}

ib_uverbs_reg_mr_resp reg_mr(int fd, const ib_uverbs_reg_mr& request,
                             std::optional<int> dma_buf = {}) {
  const auto [device, host] = in_context(fd, [](const Context& context) {
    return std::pair(&context.device(), &context.machine().fabric.host_of(context.place()));
  });
  Pinned pinned = dma_buf ? pin_dma_buf(*dma_buf, request) : pin(request, device->hardware);
  hand_over(pinned.pages, *device, *host);
  return in_context(fd,
                    [&](Context& context) { return context.reg_mr(request, std::move(pinned)); });
}

void reg_dma_buf_mr(int fd, const Method& method) {
  ib_uverbs_reg_mr request{};
  request.start = method.input<std::uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
  request.length = method.input<std::uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_LENGTH);
  request.hca_va = method.input<std::uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_IOVA);
  request.pd_handle = method.input<std::uint32_t>(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE);
  request.access_flags = method.input<std::uint32_t>(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS);
  const auto response = reg_mr(fd, request, method.input<int>(UVERBS_ATTR_REG_DMABUF_MR_FD));
  method.output_handle(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, response.mr_handle);
  method.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, response.lkey);
  method.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, response.rkey);
}

}  // namespace

bool present() { return std::getenv("VNIC_FABRIC") != nullptr; }

std::optional<unsigned> device_at(const char* path) {
  constexpr std::string_view prefix = "/dev/infiniband/uverbs";
  const std::string_view name = path ? path : "";
  unsigned device = 0;
  if (name.starts_with(prefix) && present() &&
      std::from_chars(name.begin() + prefix.size(), name.end(), device).ptr == name.end()) {
    return device;
  }
  return std::nullopt;
}

bool is_cm(const char* path) {
  return path != nullptr && std::strcmp(path, "/dev/infiniband/rdma_cm") == 0 && present();
}

unsigned device_of(int fd) {
  const Engine::Lock lock(process->machine.engine);
  return process->contexts.at(fd)->place().device;
}

int index_of(const std::string& file) {
  const Unseen unseen;
  const auto device = device_at(("/dev/infiniband/" + file).c_str());
  if (!device) {
    return -1;
  }
  const auto settings = *Settings::from_environment();
  const Host host(Host::folder(settings.fabric, settings.host));
  return static_cast<int>(kernel_index(*device, host.state().devices.at(*device).life));
}

int open_device(unsigned device) {
  return as_system_call([device] {
    Process& self = this_process();
    Machine& machine = self.machine;
    const Engine::Lock lock(machine.engine);
    const Place place{machine.fabric.settings().host, static_cast<std::uint16_t>(device)};
    const DeviceState* state = machine.fabric.find(place);
    require(device < max_devices && state && !state->removed(), ENOENT);
    // A real file, so that the provider's mmap calls need no help.
    Fd file(memfd_create("vnic", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
    checked(ftruncate(file.get(), Context::file_size), "ftruncate");
    if (state->hardware.model == Model::efa) {
      self.contexts[file.get()] =
          std::make_unique<efa::EfaContext>(machine, place, file.get(), self.started(self.srd));
    } else {
      self.contexts[file.get()] = std::make_unique<mlx5::Mlx5Context>(machine, place, file.get(),
                                                                      self.started(self.adapters));
    }
    return file.release(Role::device);
  });
}

int open_cm() {
  return as_system_call([] {
    Process& self = this_process();
    Fabric& fabric = self.machine.fabric;
    const Engine::Lock lock(self.machine.engine);
    require(fabric.find({fabric.settings().host, 0})->hardware.model == Model::mlx5, ENOENT);
    return self.started(self.manager).open_channel();
  });
}

ssize_t execute(int fd, Bytes written) {
  return as_system_call([&] {
    if (role_of(fd) == Role::cm) {
      execute_cm(fd, written);
      return std::ssize(written);
    }
    require(role_of(fd) == Role::device, EACCES);
    const Command command(written);
    if (command.opcode() == IB_USER_VERBS_CMD_REG_MR) {
      command.respond(reg_mr(fd, command.request<ib_uverbs_reg_mr>()));
    } else {
      execute_verb(fd, command);
    }
    return std::ssize(written);
  });
}

int invoke(int fd, void* argument) {
  return as_system_call([&] {
    const Method method(argument);
    if (method.is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)) {
      in_context(fd, [&](Context& context) { context.get_context(method); });
    } else if (method.is(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC)) {
      in_context(fd, [&](Context& context) { context.open_async_events(method); });
    } else {
      // For all else the library falls back to write, as on a kernel without ioctls.
      require(method.is(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR), ENOTTY);
      reg_dma_buf_mr(fd, method);
    }
    return 0;
  });
}

void release(int fd) {
  if (role_of(fd) == Role::inherited_device) {
    set_role(fd, Role::none);
  } else if (process->id == getpid()) {  // a child of vfork shares this memory
    const Engine::Lock lock(process->machine.engine);
    if (role_of(fd) == Role::cm) {
      process->started(process->manager).close_channel(fd);
    }
    set_role(fd, Role::none);
    process->contexts.erase(fd);
    process->machine.channels.erase(fd);
  }
}

}  // namespace vnic::kernel
