// NIXL has no call or symbol that gives its release. But libnixl_common logs it when it is loaded,
// so the number is among that library's constant strings, in a wheel as in any other build.

#include "release.hpp"

#include <link.h>

#include <algorithm>
#include <set>
#include <span>
#include <string>

namespace railyard::nixl_plugin {
namespace {

using Releases = std::set<std::string, std::less<>>;

bool is_release(std::string_view text) {
  return text.find_first_not_of("0123456789.") == std::string_view::npos &&
         std::ranges::count(text, '.') == 2 && !text.starts_with('.') && !text.ends_with('.') &&
         text.find("..") == std::string_view::npos;
}

int add_releases(dl_phdr_info* object, std::size_t /*size*/, void* releases) {
  const std::string_view path = object->dlpi_name;
  if (!path.substr(path.rfind('/') + 1).starts_with("libnixl_common")) {
    return 0;
  }
  for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) {
      continue;
    }
    std::string_view rest(reinterpret_cast<const char*>(object->dlpi_addr + segment.p_vaddr),
                          segment.p_filesz);
    for (auto end = rest.find('\0'); end != std::string_view::npos; end = rest.find('\0')) {
      if (is_release(rest.substr(0, end))) {
        static_cast<Releases*>(releases)->emplace(rest.substr(0, end));
      }
      rest.remove_prefix(end + 1);
    }
  }
  return 0;
}

}  // namespace

Status check_release(std::string_view built_for) {
  Releases found;
  ::dl_iterate_phdr(add_releases, &found);
  if (found.contains(built_for)) {
    return {};
  }
  const std::string ours(built_for);
  return Error(Errc::incompatible,
               "this back end was built for NIXL " + ours + ", but the process has " +
                   (found.size() == 1 ? "NIXL " + *found.begin() : "another release") +
                   "; build it with -Dnixl set to that release's source, or install nixl==" + ours);
}

}  // namespace railyard::nixl_plugin
