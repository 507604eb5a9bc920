#include "memory/protection.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <limits>
#include <optional>
#include <string>

#include "base/errors.hpp"
#include "base/fd.hpp"
#include "base/input_file.hpp"

namespace railyard {
namespace {

// The file under `self` is empty once the main thread has exited.
constexpr const char* maps_path = "/proc/thread-self/maps";

struct Vma {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  bool readable = false;
  bool writable = false;
  bool has_file = false;
};

/// `struct procmap_query` of <linux/fs.h>, which headers before Linux 6.11 lack.
struct ProcmapQuery {
  static constexpr std::uint64_t readable = 1;
  static constexpr std::uint64_t writable = 2;

  std::uint64_t size = sizeof(ProcmapQuery);
  std::uint64_t query_flags = 0;
  std::uint64_t query_addr = 0;
  std::uint64_t vma_start = 0;
  std::uint64_t vma_end = 0;
  std::uint64_t vma_flags = 0;
  std::uint64_t vma_page_size = 0;
  std::uint64_t vma_offset = 0;
  std::uint64_t inode = 0;
  std::array<std::uint64_t, 4> unused{};
};
static_assert(sizeof(ProcmapQuery) == 104);

/// The process's mappings, to be asked about rising addresses.
class Maps {
 public:
  explicit Maps(Fd file) : file_(std::move(file)) {}

  std::optional<Vma> holding(std::uintptr_t address) {
    ProcmapQuery query{.query_addr = address};
    if (::ioctl(file_.get(), _IOWR('f', 17, ProcmapQuery), &query) == 0) {
      return Vma{query.vma_start, query.vma_end, (query.vma_flags & ProcmapQuery::readable) != 0,
                 (query.vma_flags & ProcmapQuery::writable) != 0, query.inode != 0};
    }
    return errno == ENOENT ? std::nullopt : read_up_to(address);
  }

 private:
  /// Older kernels offer only the text, which takes the longer the more mappings there are.
  std::optional<Vma> read_up_to(std::uintptr_t address) {
    if (!text_) {
      file_ = {};
      text_.emplace(maps_path);
    }
    std::istream& text = *text_;
    Vma vma;
    std::string rights;
    std::string skipped;
    char dash = 0;
    std::uint64_t inode = 0;
    while (vma.end <= address && text >> std::hex >> vma.start >> dash >> vma.end >> rights >>
                                     skipped >> skipped >> std::dec >> inode) {
      text.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
    if (!text || vma.start > address) {
      return std::nullopt;
    }
    return Vma{vma.start, vma.end, rights.starts_with('r'), rights.find('w') == 1, inode != 0};
  }

  Fd file_;
  std::optional<InputFile> text_;
};

/// Touching a page past the end of its file raises SIGBUS. Linux 5.14 and later tell in advance.
bool is_past_end_of_file(std::uintptr_t address) {
  constexpr int populate_read = 22;  // MADV_POPULATE_READ
  const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  return ::madvise(reinterpret_cast<void*>(address - address % page), page, populate_read) != 0 &&
         errno == EFAULT;
}

}  // namespace

Result<Rights> protection_of(Bytes bytes) {
  Fd file(::open(maps_path, O_RDONLY | O_CLOEXEC));
  if (!file && errno != ENOENT && errno != EACCES) {
    return system_error("read the process's memory map");
  }
  if (!file) {
    return Rights::read_write;
  }
  Maps maps(std::move(file));
  bool writable = true;
  auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  for (std::size_t left = bytes.size(); left != 0;) {
    const std::optional<Vma> vma = maps.holding(address);
    if (!vma || !(vma->readable || vma->writable)) {
      return Rights::none;
    }
    const std::size_t size = std::min(left, vma->end - address);
    address += size;
    left -= size;
    if (vma->has_file && is_past_end_of_file(address - 1)) {
      return Rights::none;
    }
    writable = writable && vma->writable;
  }
  return writable ? Rights::read_write : Rights::read;
}

}  // namespace railyard
