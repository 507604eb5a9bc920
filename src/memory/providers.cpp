#include "memory/providers.hpp"

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <shared_mutex>

#include "base/errors.hpp"
#include "base/guarded.hpp"
#include "base/library_watch.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "gpudirect/cuda.hpp"
#include "memory/mapping_cache.hpp"

namespace railyard {
namespace {

void* const clear_flag = nullptr;
void* const set_flag = &device_flag;

/// A provider, and the callback that runs once it has been destroyed.
struct Owned : Immovable {
  ~Owned() {
    provider.reset();
    if (on_done) {
      run_guarded(on_done);
    }
  }

  std::unique_ptr<DeviceProvider> provider;
  Function<void()> on_done;
};

struct Listed {
  std::string name;
  std::shared_ptr<Owned> owned = std::make_shared<Owned>();
  std::mutex mutex{};
  std::map<unsigned, std::shared_ptr<Device>> devices{};

  Result<std::shared_ptr<Device>> device(unsigned ordinal) {
    const std::lock_guard lock(mutex);
    if (const auto found = devices.find(ordinal); found != devices.end()) {
      return found->second;
    }
    const auto pci = owned->provider->pci_address(ordinal);
    if (!pci) {
      return pci.error();
    }
    return devices[ordinal] =
               Device::create(std::shared_ptr<DeviceProvider>(owned, owned->provider.get()),
                              ordinal, lower_case(*pci));
  }
};

struct Providers {
  std::shared_mutex mutex;
  std::list<Listed> listed;
  std::atomic<bool> awaits_cuda = true;
  std::atomic<void* const*> new_library = &set_flag;

  auto find(std::string_view name) { return std::ranges::find(listed, name, &Listed::name); }

  void add(std::unique_ptr<DeviceProvider> provider) {
    Listed& added = listed.emplace_back(provider->name());
    added.owned->provider = std::move(provider);
    awaits_cuda = awaits_cuda && added.name != cuda::provider_name;
    update_flag();
  }

  void update_flag() const {
    void* const* const otherwise = awaits_cuda ? new_library.load() : &clear_flag;
    device_flag = listed.empty() ? otherwise : &set_flag;
  }

  /// The runtime loads libcuda at its first call, which may come long after a node has started.
  Status look_for_cuda(cuda::Load load) {
    const std::lock_guard lock(mutex);
    if (find(cuda::provider_name) != listed.end() ||
        (load == cuda::Load::if_loaded && !awaits_cuda)) {
      return {};
    }
    // The link is taken first, so that a library that is loaded from here on sets the flag.
    void* const* const link = next_library_link();
    new_library = link != nullptr ? link : &set_flag;
    auto made = cuda::make_provider(load);
    if (made) {
      add(std::move(*made));
      return {};
    }
    if (load == cuda::Load::if_loaded && made.failed()) {
      log(LogLevel::warning, "every pointer is taken for host memory, since {}",
          made.error().detail());
      awaits_cuda = false;
    }
    update_flag();
    return made.error();
  }
};

// The providers are never destroyed, since libcuda may have shut down by then.
Providers& providers() {
  static auto* const instance = new Providers;
  return *instance;
}

Status check_capabilities(const DeviceProvider& provider) {
  const DeviceProvider::Capabilities can = provider.capabilities();
  const auto needs = std::to_array<std::pair<bool, std::string_view>>({
      {can.recognises, "tell its memory from the host's (`recognises`)"},
      {can.locates, "give a device's PCI address (`locates`)"},
      {can.copies, "copy to and from host memory (`copies`)"},
      {can.flushes || can.orders_writes || !(can.dma_buf || can.peer_memory),
       "make a NIC's writes visible (`flushes` or `orders_writes`), yet lets NICs map its memory"},
  });
  for (const auto& [met, need] : needs) {
    if (!met) {
      return fail(Errc::invalid_argument, "the device provider {} cannot {}; implement that",
                  quote(provider.name()), need);
    }
  }
  return {};
}

Status check_end(DeviceProvider& provider, const DeviceAllocation& first, Bytes bytes) {
  const MutableBytes extent = first.extent;
  if (!extent.empty()) {
    if (bytes.size() <= static_cast<std::size_t>(extent.data() + extent.size() - bytes.data())) {
      return {};
    }
  } else if (const auto last = provider.recognise(&bytes.back());
             last && *last && (*last)->device == first.device) {
    return {};
  }
  return fail(Errc::out_of_range,
              "{} bytes at {} run past their allocation on {}:{}; check the size", bytes.size(),
              static_cast<const void*>(bytes.data()), provider.name(), first.device);
}

Error not_overridden(const DeviceProvider& provider, std::string_view call) {
  return fail(Errc::mapping_failed, "the device provider {} does not implement {}",
              quote(provider.name()), call);
}

}  // namespace

constinit std::atomic<void* const*> device_flag = &set_flag;

void look_for_devices() {
  Providers& all = providers();
  if (all.awaits_cuda && __atomic_load_n(all.new_library.load(), __ATOMIC_RELAXED) != nullptr) {
    std::ignore = all.look_for_cuda(cuda::Load::if_loaded);
  }
}

Result<DeviceMemory> find_device_memory(Bytes bytes, KnownHost* cache) {
  if (!may_have_devices() || bytes.empty()) {
    return DeviceMemory{};
  }
  look_for_devices();
  if (const auto known = find_host_range(bytes.data())) {
    if (cache != nullptr && !cache->holds(bytes.data())) {
      cache->remember(*known);
    }
    return DeviceMemory{};
  }
  Providers& all = providers();
  const std::shared_lock lock(all.mutex);
  for (Listed& listed : all.listed) {
    DeviceProvider& provider = *listed.owned->provider;
    const auto found = provider.recognise(bytes.data());
    if (found && !*found) {
      continue;
    }
    const Status whole = found ? check_end(provider, **found, bytes) : found.error();
    const auto device = whole ? listed.device((*found)->device) : whole.error();
    return device ? Result<DeviceMemory>({*device, **found}) : device.error();
  }
  return DeviceMemory{};
}

Result<std::shared_ptr<Device>> find_device(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  const auto ordinal = parse_number(name.substr(std::min(kind.size() + 1, name.size())), 0, 9999);
  if (!ordinal) {
    return fail(Errc::invalid_argument, "{} is not a device; give one as in cuda:0", quote(name));
  }
  Providers& all = providers();
  if (kind == cuda::provider_name) {
    if (const Status loaded = all.look_for_cuda(cuda::Load::always); !loaded) {
      return fail(Errc::no_device, "cannot use {}: {}", name, loaded.error().detail());
    }
  }
  const std::shared_lock lock(all.mutex);
  const auto listed = all.find(kind);
  if (listed == all.listed.end()) {
    return fail(Errc::no_device, "there is no device provider {}; use cuda, or register one",
                quote(kind));
  }
  return listed->device(static_cast<unsigned>(*ordinal));
}

Status copy_and_wait(const std::shared_ptr<Device>& device, const DeviceCopy& copy) {
  CopyQueue queue;
  if (Status started = queue.start(device, {&copy, 1}); !started) {
    return started;
  }
  queue.wait();
  const Status ended = queue.take_oldest();
  return ended.try_again()
             ? fail(Errc::mapping_failed, "cannot wait for a copy on {}", device->name)
             : ended;
}

Status copy_memory(MutableBytes to, Bytes from) {
  if (from.size() > to.size()) {
    return fail(Errc::out_of_range, "{} bytes do not fit in {}", from.size(), to.size());
  }
  const auto source = find_device_memory(from);
  const auto destination = source ? find_device_memory(to.first(from.size())) : source;
  if (!destination) {
    return destination.error();
  }
  if (const auto& device = source->device ? source->device : destination->device) {
    return copy_and_wait(device, {to.data(), from.data(), from.size()});
  }
  std::ranges::copy(from, to.begin());
  return {};
}

Status register_device_provider(std::unique_ptr<DeviceProvider> provider) {
  const std::string name = provider ? provider->name() : "";
  if (name.empty() || name.find(':') != std::string::npos) {
    return fail(Errc::invalid_argument, "a device provider needs a name, with no colon in it");
  }
  if (Status capable = check_capabilities(*provider); !capable) {
    return capable;
  }
  Providers& all = providers();
  const std::lock_guard lock(all.mutex);
  if (all.find(name) != all.listed.end()) {
    return fail(Errc::in_use, "there is a device provider {} already; unregister it first",
                quote(name));
  }
  all.add(std::move(provider));
  return {};
}

Status unregister_device_provider(std::string_view name, Function<void()> on_done) {
  std::list<Listed> removed;
  Providers& all = providers();
  std::unique_lock lock(all.mutex);
  const auto listed = all.find(name);
  if (listed == all.listed.end()) {
    return fail(Errc::no_device, "there is no device provider {}; check its name", quote(name));
  }
  removed.splice(removed.end(), all.listed, listed);
  all.update_flag();
  lock.unlock();
  listed->owned->on_done = std::move(on_done);
  for (const auto& [ordinal, device] : listed->devices) {
    device->retired = true;
  }
  mapping_cache().drop_stale();
  return {};
}

// Out of line, so that no program refers to the virtual table, whose size may grow.
DeviceProvider::DeviceProvider() = default;
DeviceProvider::~DeviceProvider() = default;

Result<std::optional<DeviceAllocation>> DeviceProvider::recognise(const std::byte* /*address*/) {
  return not_overridden(*this, "recognise");
}
Result<std::string> DeviceProvider::pci_address(unsigned /*device*/) {
  return not_overridden(*this, "pci_address");
}
Result<std::unique_ptr<DeviceQueue>> DeviceProvider::open_queue(unsigned /*device*/) {
  return not_overridden(*this, "open_queue");
}
Result<DeviceLease> DeviceProvider::allocate_pinned(unsigned /*device*/, std::size_t /*size*/) {
  return not_overridden(*this, "allocate_pinned");
}
Result<DeviceLease> DeviceProvider::allocate(unsigned /*device*/, std::size_t /*size*/) {
  return not_overridden(*this, "allocate");
}
Status DeviceProvider::prepare(unsigned /*device*/, MutableBytes /*range*/) { return {}; }
Result<DmaBuf> DeviceProvider::export_dma_buf(unsigned /*device*/, MutableBytes /*range*/) {
  return not_overridden(*this, "export_dma_buf");
}
bool DeviceProvider::needs_flush(unsigned /*device*/) { return true; }
Status DeviceProvider::flush(unsigned /*device*/) { return not_overridden(*this, "flush"); }
Result<DeviceHandle> DeviceProvider::share(unsigned /*device*/, MutableBytes /*range*/) {
  return not_overridden(*this, "share");
}
Result<DeviceLease> DeviceProvider::open_shared(unsigned /*device*/, const DeviceHandle& /*handle*/,
                                                std::size_t /*size*/) {
  return not_overridden(*this, "open_shared");
}

}  // namespace railyard
