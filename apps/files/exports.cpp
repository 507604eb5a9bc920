#include "files/exports.hpp"

#include <filesystem>
#include <vector>

#include "base/text.hpp"

namespace railyard::files {
namespace {

constexpr std::string_view memory_prefix = "mem:";

Fd open_export(const std::string& path) {
  return Fd(::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

}  // namespace

Status Exports::add(std::string_view spec) {
  const std::size_t equals = spec.find('=');
  const std::string_view name = spec.substr(0, equals);
  if (equals == std::string_view::npos || name.empty() ||
      name.find('/') != std::string_view::npos) {
    return fail(Errc::bad_config, "--export {}: write NAME=DIR[,rw] or NAME=mem:SIZE", quote(spec));
  }
  auto target = parse_target(spec.substr(equals + 1));
  if (!target) {
    return fail(target.error().code(), "--export {}: {}", quote(name), target.error().detail());
  }
  if (!exports_.emplace(name, std::move(*target)).second) {
    return fail(Errc::bad_config, "--export {} is given twice; rename one", quote(name));
  }
  return {};
}

Result<Exports::Export> Exports::parse_target(std::string_view text) {
  const bool writable = text.ends_with(",rw");
  text.remove_suffix(writable ? 3 : 0);
  if (text.starts_with(memory_prefix)) {
    const auto size = parse_size(text.substr(memory_prefix.size()));
    if (!size || *size == 0) {
      return size ? fail(Errc::bad_config, "the size must be more than 0") : size.error();
    }
    return Export{.writable = true, .memory_size = *size};
  }
  const std::string path(text);
  if (!open_export(path)) {
    const int number = errno;
    return fail(Errc::bad_config, "cannot open {}: {}; name a directory, as DIR or DIR,rw",
                quote(path), errno_text(number));
  }
  // The working directory may be replaced too, but those above it may be closed to this user.
  std::error_code ignored;
  const std::string absolute = std::filesystem::absolute(path, ignored);
  return Export{.directory = open_export(absolute) ? absolute : path, .writable = writable};
}

Status Exports::allocate(Node& node) {
  for (auto& [name, target] : exports_) {
    if (target.directory.empty()) {
      auto region = node.allocate(target.memory_size);
      if (!region) {
        return fail(region.error().code(), "--export {}: {}", quote(name), region.error().detail());
      }
      target.region = std::move(*region);
      target.memory = std::make_unique<Memory>();
      target.memory->bytes = target.region.bytes().first(target.memory_size);
    }
  }
  return {};
}

Result<Location> Exports::locate(const Begin& request) const {
  const auto found = exports_.find(request.export_name);
  if (found == exports_.end()) {
    std::vector<std::string> names;
    names.reserve(exports_.size());
    for (const auto& [name, target] : exports_) {
      names.push_back(quote(name));
    }
    return fail(Errc::invalid_argument, "there is no export {}; {}", quote(request.export_name),
                names.empty() ? "start railyardd with --export" : "choose from " + join(names));
  }
  const auto& [name, target] = *found;
  if (request.for_writing && !target.writable) {
    return fail(Errc::access_denied, "the export {} is read-only; export it as NAME=DIR,rw",
                quote(name));
  }
  if (target.memory && !request.path.empty()) {
    return fail(Errc::invalid_argument, "the export {} is memory, and holds no files; leave out {}",
                quote(name), quote(request.path));
  }
  if (target.memory) {
    return Location{.memory = target.memory.get()};
  }
  Fd directory = open_export(target.directory);
  if (!directory) {
    const int number = errno;
    return fail(Errc::system, "cannot open {}, the directory of the export {}: {}; restore it",
                quote_path(target.directory), quote(name), errno_text(number));
  }
  return Location{Root(std::move(directory), name)};
}

}  // namespace railyard::files
