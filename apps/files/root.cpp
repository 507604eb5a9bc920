#include "files/root.hpp"

#include <linux/openat2.h>
#include <sys/syscall.h>

#include "base/text.hpp"

namespace railyard::files {
namespace {

constexpr int open_attempts = 64;

}  // namespace

Fd Root::open(const std::string& path, int flags) const {
  const char* const text = path.empty() ? "." : path.c_str();
  if (!is_export()) {
    return Fd(::open(text, flags | O_CLOEXEC));
  }
  open_how how{.flags = static_cast<std::uint64_t>(flags | O_CLOEXEC),
               .mode = 0,
               .resolve = RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS};
  long file = -1;
  // EAGAIN: a rename somewhere kept the kernel from proving that `..` stayed inside.
  int attempts = open_attempts;
  do {
    file = ::syscall(SYS_openat2, directory_->get(), text, &how, sizeof how);
  } while (file < 0 && errno == EAGAIN && --attempts > 0);
  return Fd(static_cast<int>(file));
}

Error Root::open_error(std::string_view path) const {
  const int number = errno;
  if (number == EXDEV) {
    return fail(Errc::access_denied, "{} leads out of the export {}; name a file inside it",
                quote_path(path), quote(name_));
  }
  if (number == ENOSYS) {
    return fail(Errc::system, "exports need openat2; run railyardd on Linux 5.6 or later");
  }
  return cannot("open", label(path), number);
}

bool Root::examine(const std::string& path, struct stat& found) const {
  const Fd file = open(path, O_PATH);
  return file && ::fstat(file.get(), &found) == 0;
}

}  // namespace railyard::files
