#include "path_cache/umad.hpp"

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <climits>

#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>

#include "base/dynamic_library.hpp"
#include "base/errors.hpp"
#include "path_cache/mad.hpp"

namespace railyard::path_cache {
namespace {

constexpr int sa_queue_pair = 1;
constexpr std::uint16_t default_partition = 0x7fff;
/// With the subnet's prefix, this makes the SA's GID.
constexpr std::uint64_t well_known_sa_guid = 0x0200'0000'0000'0002;

struct Library final : DynamicLibrary {
  Library() : DynamicLibrary("libibumad.so.3", "libibumad3") {}

  decltype(&umad_close_port) close_port = find("umad_close_port", "IBUMAD_1.0");
  decltype(&umad_free_ca_device_list) free_ca_device_list =
      find("umad_free_ca_device_list", "IBUMAD_1.1");
  decltype(&umad_get_ca) get_ca = find("umad_get_ca", "IBUMAD_1.0");
  decltype(&umad_get_ca_device_list) get_ca_device_list =
      find("umad_get_ca_device_list", "IBUMAD_1.1");
  decltype(&umad_get_fd) get_fd = find("umad_get_fd", "IBUMAD_1.0");
  decltype(&umad_get_mad) get_mad = find("umad_get_mad", "IBUMAD_1.0");
  decltype(&umad_get_mad_addr) get_mad_addr = find("umad_get_mad_addr", "IBUMAD_1.0");
  decltype(&umad_open_port) open_port = find("umad_open_port", "IBUMAD_1.0");
  decltype(&umad_recv) recv = find("umad_recv", "IBUMAD_1.0");
  decltype(&umad_register) register_agent = find("umad_register", "IBUMAD_1.0");
  decltype(&umad_release_ca) release_ca = find("umad_release_ca", "IBUMAD_1.0");
  decltype(&umad_send) send = find("umad_send", "IBUMAD_1.0");
  decltype(&umad_set_addr) set_addr = find("umad_set_addr", "IBUMAD_1.0");
  decltype(&umad_set_grh) set_grh = find("umad_set_grh", "IBUMAD_1.0");
  decltype(&umad_set_pkey) set_pkey = find("umad_set_pkey", "IBUMAD_1.0");
  decltype(&umad_size) size = find("umad_size", "IBUMAD_1.0");
  decltype(&umad_status) status_of = find("umad_status", "IBUMAD_1.0");
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

bool has_rdma_device() {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir(SYS_INFINIBAND), ::closedir);
  while (const dirent* const entry = folder ? ::readdir(folder.get()) : nullptr) {
    if (entry->d_name[0] != '.') {
      return true;
    }
  }
  return false;
}

int whole_milliseconds(Duration time) {
  return static_cast<int>(
      std::min<std::int64_t>(std::chrono::ceil<std::chrono::milliseconds>(time).count(), INT_MAX));
}

PortInfo info_of(const umad_port_t& port) {
  return {.device = static_cast<const char*>(port.ca_name),
          .number = port.portnum,
          .gid = std::bit_cast<Gid>(std::array{port.gid_prefix, port.port_guid}),
          .active = port.state == IBV_PORT_ACTIVE || port.state == IBV_PORT_ACTIVE_DEFER,
          .lid = static_cast<std::uint16_t>(port.base_lid),
          .lmc = static_cast<std::uint8_t>(port.lmc),
          .manager_lid = static_cast<std::uint16_t>(port.sm_lid),
          .manager_sl = static_cast<std::uint8_t>(port.sm_sl),
          .pkeys = {port.pkeys, port.pkeys + port.pkeys_size}};
}

/// The SA is in the default partition. Full membership is preferred, as the kernel does.
int default_pkey_index(const PortInfo& port) {
  auto found = std::ranges::find(port.pkeys, default_partition | 0x8000);
  if (found == port.pkeys.end()) {
    found = std::ranges::find(port.pkeys, default_partition);
  }
  return found == port.pkeys.end() ? 0 : static_cast<int>(found - port.pkeys.begin());
}

void add_grh(Buffer& storage, const PortInfo& port) {
  ib_mad_addr_t global{};
  global.ib_gid.global.subnet_prefix = raw_gid(port.gid).global.subnet_prefix;
  global.ib_gid.global.interface_id = htobe64(well_known_sa_guid);
  library().set_grh(storage.data(), &global);
}

/// Puts `mad` behind the kernel's header.
Buffer with_header(Bytes mad) {
  Buffer storage(library().size() + mad.size());
  copy_bytes(static_cast<std::byte*>(library().get_mad(storage.data())), mad);
  return storage;
}

}  // namespace

Result<std::vector<PortInfo>> list_ports() {
  if (!has_rdma_device()) {
    return std::vector<PortInfo>();
  }
  if (!library().status()) {
    return library().status().error();
  }
  const std::unique_ptr<umad_device_node, decltype(&umad_free_ca_device_list)> devices(
      library().get_ca_device_list(), library().free_ca_device_list);
  std::vector<PortInfo> ports;
  for (const umad_device_node* node = devices.get(); node != nullptr; node = node->next) {
    umad_ca_t device{};
    if (library().get_ca(node->ca_name, &device) != 0) {
      continue;
    }
    const std::unique_ptr<umad_ca_t, decltype(&umad_release_ca)> owner(&device,
                                                                       library().release_ca);
    for (const umad_port_t* const port : device.ports) {
      const std::string_view layer =
          port != nullptr ? static_cast<const char*>(port->link_layer) : "";
      if (layer == "InfiniBand" || layer == "IB") {
        ports.push_back(info_of(*port));
      }
    }
  }
  std::ranges::sort(ports, {}, &PortInfo::name);
  return ports;
}

Result<std::unique_ptr<Umad>> Umad::open(const PortInfo& port) {
  const auto refusal = [&](int result) {
    // libibumad turns every failure of a system call into one of these two.
    const int number = (result == -EIO || result == -EPERM) && errno != 0 ? errno : -result;
    return fail(Errc::no_device,
                "cannot open the umad device of {}: {}; load the module ib_umad and check the "
                "permissions of /dev/infiniband/umad*, or run railyardd as root",
                port.name(), errno_text(number));
  };
  errno = 0;
  const int descriptor = library().open_port(port.device.c_str(), port.number);
  if (descriptor < 0) {
    return refusal(descriptor);
  }
  auto umad = std::make_unique<Umad>(descriptor);
  // Without this, a child process would keep the port's Reports.
  ::fcntl(library().get_fd(descriptor), F_SETFD, FD_CLOEXEC);
  umad->agent_ = library().register_agent(descriptor, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION,
                                          UMAD_RMPP_VERSION, nullptr);
  if (umad->agent_ < 0) {
    return refusal(umad->agent_);
  }
  return umad;
}

Umad::~Umad() { library().close_port(descriptor_); }

// NOLINTBEGIN(readability-make-member-function-const): they change the device
bool Umad::claim_reports() {
  std::array<long, 16 / sizeof(long)> methods{1L << UMAD_METHOD_REPORT};
  return library().register_agent(descriptor_, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION,
                                  UMAD_RMPP_VERSION, methods.data()) >= 0;
}

Status Umad::ask(const PortInfo& port, Bytes request, Duration timeout) {
  Buffer storage = with_header(request);
  library().set_addr(storage.data(), port.manager_lid, sa_queue_pair, port.manager_sl,
                     static_cast<int>(UMAD_QKEY));
  library().set_pkey(storage.data(), default_pkey_index(port));
  const auto send = [&] {
    return library().send(descriptor_, agent_, storage.data(), static_cast<int>(request.size()),
                          whole_milliseconds(timeout), 0) == 0;
  };
  bool sent = send();
  // This is how the kernel says that the port requires a GRH, as a virtual function's does. Other
  // ports must not send one, since not every manager has the well-known GID.
  if (!sent && errno == EINVAL) {
    add_grh(storage, port);
    sent = send();
  }
  return sent ? Status() : system_error("send a query to the SA");
}

void Umad::answer(const ReceivedMad& request, Bytes answer) {
  Buffer storage = with_header(answer);
  // The header has the sender's address, all but its Q_Key.
  std::copy_n(request.storage.begin(), library().size(), storage.begin());
  library().get_mad_addr(storage.data())->qkey = htobe32(UMAD_QKEY);
  // If the answer is lost, the SA asks again.
  library().send(descriptor_, agent_, storage.data(), static_cast<int>(answer.size()), 0, 0);
}

Result<Umad::ReceivedMad> Umad::receive(Duration wait) {
  int length = mad_size;
  Buffer storage(library().size() + mad_size);
  int result = library().recv(descriptor_, storage.data(), &length, whole_milliseconds(wait));
  if (result == -ENOSPC) {
    storage.resize(library().size() + static_cast<std::size_t>(length));
    result = library().recv(descriptor_, storage.data(), &length, 0);
  }
  if (result == -EAGAIN || result == -ETIMEDOUT || result == -EINTR) {
    return Error(Errc::try_again);
  }
  if (result < 0) {
    return system_error("read from the umad device", -result);
  }
  const Bytes mad(static_cast<const std::byte*>(library().get_mad(storage.data())),
                  static_cast<std::size_t>(length));
  const std::uint16_t from_lid = be16toh(library().get_mad_addr(storage.data())->lid);
  const bool returned = library().status_of(storage.data()) != 0;
  return ReceivedMad{std::move(storage), mad, from_lid, returned};
}
// NOLINTEND(readability-make-member-function-const)

}  // namespace railyard::path_cache
