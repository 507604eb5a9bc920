#include "base/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/errors.hpp"

namespace railyard {

Result<Fd> create_shared_memory(const char* label, std::size_t size) {
  Fd memory(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return system_error("create shared memory");
  }
  return memory;
}

Result<Mapping> Mapping::of(const Fd& memory, std::size_t size, bool writable) {
  struct stat file{};
  const int seals = ::fcntl(memory.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(memory.get(), &file) != 0 ||
      static_cast<std::size_t>(file.st_size) < size) {
    return fail(Errc::protocol, "the shared memory is too short, or its size is not sealed");
  }
  void* const address =
      ::mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, memory.get(), 0);
  if (address == MAP_FAILED) {
    return system_error("map shared memory");
  }
  return Mapping({static_cast<std::byte*>(address), size});
}

Mapping::~Mapping() {
  if (!bytes_.empty()) {
    ::munmap(bytes_.data(), bytes_.size());
  }
}

}  // namespace railyard
