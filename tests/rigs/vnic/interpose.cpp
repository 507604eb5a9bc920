// The C library's functions through which libibverbs reaches the kernel. They have names of their
// own here, because the headers declare or redirect the real ones in ways that vary.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cstdarg>

#include <infiniband/verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "core/host.hpp"
#include "interfaces.hpp"
#include "kernel.hpp"

#define INTERPOSES(name) __asm__(#name) __attribute__((visibility("default")))

// Has no guard, because a sanitizer calls some of these before its own guards work.
#define NEXT(name, type)                                   \
  [] {                                                     \
    static constinit std::atomic<void*> next;              \
    if (!next) {                                           \
      next = dlsym(RTLD_NEXT, #name);                      \
    }                                                      \
    return reinterpret_cast<decltype(type)*>(next.load()); \
  }()

namespace vnic {

// NOLINTBEGIN(misc-use-internal-linkage)
int on_open(const char* path, int flags, ...) INTERPOSES(open);
int on_open64(const char* path, int flags, ...) INTERPOSES(open64);
int on_openat(int folder, const char* path, int flags, ...) INTERPOSES(openat);
DIR* on_opendir(const char* path) INTERPOSES(opendir);
std::FILE* on_fopen(const char* path, const char* mode) INTERPOSES(fopen);
std::FILE* on_fopen64(const char* path, const char* mode) INTERPOSES(fopen64);
int on_getifaddrs(ifaddrs** list) INTERPOSES(getifaddrs);
unsigned on_if_nametoindex(const char* name) INTERPOSES(if_nametoindex);
char* on_if_indextoname(unsigned index, char* name) INTERPOSES(if_indextoname);
int on_stat(const char* path, struct stat* status) INTERPOSES(stat);
int on_stat64(const char* path, struct stat* status) INTERPOSES(stat64);
int on_fstat(int fd, struct stat* status) INTERPOSES(fstat);
int on_fstat64(int fd, struct stat* status) INTERPOSES(fstat64);
// For libraries that were built against glibc 2.32 or older.
int on_xstat(int version, const char* path, struct stat* status) INTERPOSES(__xstat);
int on_fxstat(int version, int fd, struct stat* status) INTERPOSES(__fxstat);
int on_access(const char* path, int mode) INTERPOSES(access);
ssize_t on_write(int fd, const void* data, std::size_t size) INTERPOSES(write);
int on_ioctl(int fd, unsigned long request, ...) INTERPOSES(ioctl);
int on_close(int fd) INTERPOSES(close);
int on_socket(int domain, int type, int protocol) INTERPOSES(socket);
int on_get_device_index(ibv_device* device) INTERPOSES(ibv_get_device_index);
ibv_fork_status on_is_fork_initialized() INTERPOSES(ibv_is_fork_initialized);
// NOLINTEND(misc-use-internal-linkage)

namespace {

mode_t mode_in(int flags, std::va_list rest) {
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  return creates ? va_arg(rest, mode_t) : 0;
}

int open_with(decltype(on_open)* next, const char* path, int flags, std::va_list rest) {
  if (const auto device = kernel::device_at(path)) {
    return kernel::open_device(*device);
  }
  if (kernel::is_cm(path)) {
    return kernel::open_cm();
  }
  return next(interfaces::SysfsPath(path).get(), flags, mode_in(flags, rest));
}

bool describe(std::optional<unsigned> device, struct stat* status) {
  if (device) {
    *status = {};
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = makedev(uverbs_major, first_uverbs_minor + *device);
  }
  return device.has_value();
}

std::optional<unsigned> device_open_as(int fd) {
  if (role_of(fd) == Role::cm) {
    return max_devices;  // any character device will do
  }
  return role_of(fd) == Role::device ? std::optional(kernel::device_of(fd)) : std::nullopt;
}

}  // namespace

int on_open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int fd = open_with(NEXT(open, on_open), path, flags, rest);
  va_end(rest);
  return fd;
}

int on_open64(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int fd = open_with(NEXT(open64, on_open), path, flags, rest);
  va_end(rest);
  return fd;
}

int on_openat(int folder, const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_in(flags, rest);
  va_end(rest);
  return NEXT(openat, on_openat)(folder, interfaces::SysfsPath(path).get(), flags, mode);
}

DIR* on_opendir(const char* path) {
  return NEXT(opendir, on_opendir)(interfaces::SysfsPath(path).get());
}

std::FILE* on_fopen(const char* path, const char* mode) {
  return NEXT(fopen, on_fopen)(interfaces::SysfsPath(path).get(), mode);
}

std::FILE* on_fopen64(const char* path, const char* mode) {
  return NEXT(fopen64, on_fopen)(interfaces::SysfsPath(path).get(), mode);
}

int on_getifaddrs(ifaddrs** list) {
  const int result = NEXT(getifaddrs, on_getifaddrs)(list);
  if (result == 0 && *list) {
    interfaces::append_to(**list);
  }
  return result;
}

unsigned on_if_nametoindex(const char* name) {
  const auto index = interfaces::index_of(name);
  return index ? *index : NEXT(if_nametoindex, on_if_nametoindex)(name);
}

char* on_if_indextoname(unsigned index, char* name) {
  if (const auto modelled = interfaces::name_of(index)) {
    name[modelled->copy(name, modelled->size())] = '\0';
    return name;
  }
  return NEXT(if_indextoname, on_if_indextoname)(index, name);
}

int on_stat(const char* path, struct stat* status) {
  return describe(kernel::device_at(path), status)
             ? 0
             : NEXT(stat, on_stat)(interfaces::SysfsPath(path).get(), status);
}

int on_stat64(const char* path, struct stat* status) {
  return describe(kernel::device_at(path), status)
             ? 0
             : NEXT(stat64, on_stat)(interfaces::SysfsPath(path).get(), status);
}

int on_fstat(int fd, struct stat* status) {
  return describe(device_open_as(fd), status) ? 0 : NEXT(fstat, on_fstat)(fd, status);
}

int on_fstat64(int fd, struct stat* status) {
  return describe(device_open_as(fd), status) ? 0 : NEXT(fstat64, on_fstat)(fd, status);
}

int on_xstat(int /*version*/, const char* path, struct stat* status) {
  return on_stat(path, status);
}

int on_fxstat(int /*version*/, int fd, struct stat* status) { return on_fstat(fd, status); }

int on_access(const char* path, int mode) {
  return kernel::device_at(path) ? 0
                                 : NEXT(access, on_access)(interfaces::SysfsPath(path).get(), mode);
}

ssize_t on_write(int fd, const void* data, std::size_t size) {
  if (const Role role = role_of(fd);
      role == Role::device || role == Role::cm || role == Role::inherited_device) {
    return kernel::execute(fd, {static_cast<const std::byte*>(data), size});
  }
  return NEXT(write, on_write)(fd, data, size);
}

int on_ioctl(int fd, unsigned long request, ...) {
  std::va_list rest;
  va_start(rest, request);
  void* const argument = va_arg(rest, void*);
  va_end(rest);
  if (request == RDMA_VERBS_IOCTL && role_of(fd) == Role::device) {
    return kernel::invoke(fd, argument);
  }
  return NEXT(ioctl, on_ioctl)(fd, request, argument);
}

int on_close(int fd) {
  if (const Role role = role_of(fd); role != Role::none && role != Role::internal) {
    kernel::release(fd);
  }
  return NEXT(close, on_close)(fd);
}

// Where the real kernel lists its devices by netlink, the library never reads the simulated sysfs.
int on_socket(int domain, int type, int protocol) {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA && kernel::present()) {
    errno = EPROTONOSUPPORT;
    return -1;
  }
  return NEXT(socket, on_socket)(domain, type, protocol);
}

// Without netlink, librdmacm could not tell a device that has come back from its dead self.
int on_get_device_index(ibv_device* device) { return kernel::index_of(device->dev_name); }

// Since Linux 5.12, the kernel says by netlink that pinned pages are safe from `fork`.
ibv_fork_status on_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

}  // namespace vnic
