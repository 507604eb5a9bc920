#include "lcore/telemetry_socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include <rte_eal.h>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

/// By EAL's rule, which dpdk-telemetry.py follows too.
std::string runtime_root() {
  if (const char* const of_service = std::getenv("RUNTIME_DIRECTORY")) {
    return of_service;
  }
  if (::getuid() == 0) {
    return "/var/run";
  }
  const char* const of_user = std::getenv("XDG_RUNTIME_DIR");
  return of_user != nullptr ? of_user : "/tmp";
}

Status make_own_folder(const std::string& path) {
  struct stat found{};
  if ((::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      ::access(path.c_str(), W_OK | X_OK) != 0 || ::lstat(path.c_str(), &found) != 0) {
    return system_error("write to " + quote(path));
  }
  if (!S_ISDIR(found.st_mode) || found.st_uid != ::geteuid()) {
    return fail(Errc::system, "{} is not a folder of this user", quote(path));
  }
  return {};
}

/// Empty unless the descriptor is a socket that listens in the file system.
std::string listening_path(int fd) {
  int listens = 0;
  socklen_t flag_size = sizeof listens;
  sockaddr_un address{};
  socklen_t size = sizeof address - 1;
  const bool found = ::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size) == 0 &&
                     listens != 0 &&
                     ::getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  return found && address.sun_family == AF_UNIX ? address.sun_path : "";
}

struct EalSocket {
  Fd listener;
  std::string path;
  std::string spare_path;  ///< a second, hidden name
};

// Never destroyed: EAL's threads listen until the process has gone.
std::vector<EalSocket>& eal_sockets() {
  static auto* const instance = new std::vector<EalSocket>;
  return *instance;
}

/// EAL unlinks its sockets at exit, even at that of a forked child, whose parent still serves them.
void after_eal_has_unlinked() {
  for (const EalSocket& socket : eal_sockets()) {
    std::ignore = in_forked_child() ? ::link(socket.spare_path.c_str(), socket.path.c_str())
                                    : ::unlink(socket.spare_path.c_str());
  }
}

}  // namespace

Status prepare_telemetry_socket(std::string_view file_prefix) {
  const std::string shared = runtime_root() + "/dpdk";
  const std::string own = fmt::format("{}/{}", shared, file_prefix);
  // With the number that tells processes of one prefix apart.
  if (own.size() + sizeof "/dpdk_telemetry.v2:32767" > sizeof sockaddr_un::sun_path) {
    return fail(Errc::system, "{} is too long a path for a socket", quote(own));
  }
  const Status made = make_own_folder(shared);
  return made ? make_own_folder(own) : made;
}

void guard_telemetry_sockets(const Function<void()>& start_eal) {
  (void)std::atexit(after_eal_has_unlinked);  // Handlers run last first, so this follows EAL's.
  start_eal();
  const std::string folder = fmt::format("{}/", rte_eal_get_runtime_dir());
  if (folder == "/") {
    return;  // EAL could not make one, and every path would match.
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    const auto fd =
        static_cast<int>(parse_number(entry->path().filename().native(), 0, INT32_MAX).value_or(0));
    if (const std::string path = listening_path(fd); path.starts_with(folder)) {
      const std::string spare = fmt::format("{}.{}", folder, path.substr(folder.size()));
      ::fcntl(fd, F_SETFD, FD_CLOEXEC);
      ::unlink(spare.c_str());  // of a process that was killed
      std::ignore = ::link(path.c_str(), spare.c_str());
      eal_sockets().push_back({closed_on_fork(fd), path, spare});
    }
  }
}

}  // namespace railyard
