#include "base/library_watch.hpp"

#include <dlfcn.h>
#include <link.h>

#include <string>

namespace railyard {

void* const* next_library_link() {
  std::string last;
  ::dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* name) {
        *static_cast<std::string*>(name) = library->dlpi_name;
        return 0;
      },
      &last);
  void* const kept = ::dlopen(last.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  link_map* entry = nullptr;
  if (kept == nullptr || ::dlinfo(kept, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) != 0) {
    return nullptr;
  }
  return reinterpret_cast<void* const*>(&entry->l_next);
}

}  // namespace railyard
