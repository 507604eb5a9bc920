#include "lcore/muted_output.hpp"

#include <sys/types.h>

#include <atomic>
#include <cstdio>

namespace railyard {
namespace {

// NOLINTBEGIN(*-non-const-global-variables)
std::atomic<FILE*> real_output = nullptr;
thread_local bool is_muted = false;
// NOLINTEND(*-non-const-global-variables)

ssize_t pass_unless_muted(void* /*cookie*/, const char* text, std::size_t size) {
  if (!is_muted) {
    size = std::fwrite(text, 1, size, real_output);
    (void)std::fflush(real_output);
  }
  return static_cast<ssize_t>(size);
}

/// It is never closed, since another thread may have read `stdout` and not yet used it. It has no
/// buffer, so that each thread's text is judged on that thread.
FILE* open_filter() {
  FILE* const filter = ::fopencookie(nullptr, "w", {nullptr, pass_unless_muted, nullptr, nullptr});
  if (filter != nullptr) {
    (void)std::setvbuf(filter, nullptr, _IONBF, 0);
  }
  return filter;
}

}  // namespace

MutedOutput::MutedOutput() {
  static FILE* const filter = open_filter();
  is_muted = true;
  real_output = stdout;
  if (filter != nullptr) {
    stdout = filter;  // In glibc it is an ordinary variable.
  }
}

MutedOutput::~MutedOutput() {
  stdout = real_output;
  is_muted = false;
}

}  // namespace railyard
