#include "memory/shared_pages.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/signals.hpp"

namespace railyard {
namespace {

constexpr const char* region_label = "railyard-region";

/// Gives null if the pool has too few pages.
std::unique_ptr<SharedPages> take_from_pool(std::size_t size) {
  auto file = create_huge_shared_memory(region_label, size);
  auto mapping = file ? Mapping::of(*file, size) : file.error();
  // A control group's limit shows only when a page is taken, and at a first touch that is a SIGBUS.
  const SignalsBlocked uninterrupted;
  if (!mapping || ::fallocate(file->get(), 0, 0, std::ssize(mapping->pages())) != 0) {
    return nullptr;
  }
  return std::make_unique<SharedPages>(std::move(*file), std::move(*mapping), true);
}

}  // namespace

Result<std::unique_ptr<SharedPages>> SharedPages::allocate(std::size_t size, bool from_pool) {
  const bool fills_a_huge_page = size >= huge_page_size;
  if (auto pages = from_pool && fills_a_huge_page ? take_from_pool(size) : nullptr) {
    return pages;
  }
  auto file = create_shared_memory(region_label, size);
  auto mapping = file ? Mapping::of(*file, size) : file.error();
  if (!mapping) {
    return mapping.error();
  }
  if (fills_a_huge_page) {
    ::madvise(mapping->bytes().data(), size, MADV_HUGEPAGE);
  }
  return std::make_unique<SharedPages>(std::move(*file), std::move(*mapping), false);
}

SharedPages::~SharedPages() {
  // A peer that still maps the file must not keep its pages in being. Those of the pool stay until
  // it lets go, since its late write would be a SIGBUS if the pool had run dry by then.
  if (!from_pool_) {
    ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                std::ssize(mapping_.bytes()));
  }
}

}  // namespace railyard
