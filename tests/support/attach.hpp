#pragma once

#include <sys/uio.h>
#include <unistd.h>

namespace railyard::test {

/// Whether this process can read itself by cross-memory attach. A container may forbid that, and
/// qemu-user lacks it.
inline bool can_attach() {
  char byte = 0;
  const iovec place{&byte, 1};
  return ::process_vm_readv(::getpid(), &place, 1, &place, 1, 0) == 1;
}

}  // namespace railyard::test

#define NEEDS_ATTACH() \
  if (!::railyard::test::can_attach()) GTEST_SKIP() << "cross-memory attach is forbidden here"
