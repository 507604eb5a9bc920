#include "base/mapping.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/errors.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

Result<Fd> create_sealed_file(const char* label, std::size_t size, unsigned flags) {
  Fd memory(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING | flags));
  if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return system_error("create shared memory");
  }
  return memory;
}

std::size_t length_to_map(const Fd& memory, std::size_t size) {
  struct statfs system{};
  const bool is_huge = ::fstatfs(memory.get(), &system) == 0 && system.f_type == HUGETLBFS_MAGIC;
  return is_huge ? round_up(size, static_cast<std::size_t>(system.f_bsize)) : size;
}

}  // namespace

Result<Fd> create_shared_memory(const char* label, std::size_t size) {
  return create_sealed_file(label, size, 0);
}

Result<Fd> create_huge_shared_memory(const char* label, std::size_t size) {
  return create_sealed_file(label, round_up(size, huge_page_size), MFD_HUGETLB | MFD_HUGE_2MB);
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
  return Mapping({static_cast<std::byte*>(address), length_to_map(memory, size)}, size);
}

Mapping::~Mapping() {
  if (!pages_.empty()) {
    ::munmap(pages_.data(), pages_.size());
  }
}

}  // namespace railyard
