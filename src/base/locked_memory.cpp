#include "base/locked_memory.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <string>

#include "base/input_file.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

/// `CAP_IPC_LOCK` lifts the limit, but only in the first user namespace.
bool may_lock_without_limit() {
  constexpr ino_t first_user_namespace = 0xEFFF'FFFD;
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  struct stat users{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & (1U << unsigned{CAP_IPC_LOCK})) != 0 &&
         (::stat("/proc/self/ns/user", &users) != 0 || users.st_ino == first_user_namespace);
}

std::size_t pinned_bytes() {
  InputFile status("/proc/self/status");
  std::size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:" && status >> kibibytes) {
      break;
    }
  }
  return kibibytes * kib;
}

}  // namespace

std::optional<LockedMemory> locked_memory() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ||
      may_lock_without_limit()) {
    return std::nullopt;
  }
  return LockedMemory{limit.rlim_cur, pinned_bytes()};
}

}  // namespace railyard
