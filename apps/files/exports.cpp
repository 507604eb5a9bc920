#include "files/exports.hpp"

#include <linux/openat2.h>
#include <sys/syscall.h>

#include <filesystem>
#include <vector>

#include "base/text.hpp"

namespace railyard::files {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view memory_prefix = "mem:";
constexpr std::uint32_t memory_mode = 0644;
constexpr int open_attempts = 8;

/// A memory export, which is written in place.
class MemoryFile final : public File {
 public:
  MemoryFile(std::string label, MutableBytes bytes, bool for_writing)
      : File(std::move(label), {bytes.size(), memory_mode}),
        bytes_(bytes),
        for_writing_(for_writing) {}

  Status finish() override { return for_writing_ ? check_all_written() : Status(); }

 private:
  Status read_range(std::uint64_t offset, MutableBytes into) override {
    copy_bytes(into.data(), bytes_.subspan(offset, into.size()));
    return {};
  }
  Status write_range(std::uint64_t offset, Bytes bytes) override {
    copy_bytes(bytes_.data() + offset, bytes);
    return {};
  }

  MutableBytes bytes_;
  bool for_writing_;
};

OpenFile open_memory(MutableBytes memory, const Open& request) {
  const std::string& name = request.export_name;
  if (!request.path.empty()) {
    return fail(Errc::invalid_argument, "the export {} is memory, and holds no files; leave out {}",
                quote(name), quote(request.path));
  }
  const std::uint64_t size = request.for_writing ? request.attributes.size : memory.size();
  if (size > memory.size()) {
    return fail(Errc::too_large, "{} bytes do not fit the {} of the export {}; export more memory",
                size, memory.size(), quote(name));
  }
  return std::make_unique<MemoryFile>(name, memory.first(size), request.for_writing);
}

/// The paths beneath one export's directory. The kernel keeps them there, so there is no race.
class Tree {
 public:
  Tree(const Fd& root, std::string_view name) : root_(root), name_(name) {}

  [[nodiscard]] OpenFile read(const fs::path& path) const {
    Fd file = open(path, read_flags);
    if (!file) {
      return open_error(path);
    }
    return read_file(std::move(file), label(path));
  }

  [[nodiscard]] OpenFile replace(fs::path path, const Open& request) const {
    if (!path.has_filename() || open(path, O_PATH | O_DIRECTORY)) {
      path /= request.source_name;
    }
    if (!open(path, O_PATH) && errno != ENOENT) {
      return open_error(path);
    }
    if (!path.has_filename()) {
      return apps::malformed("name of the source");
    }
    Fd directory = open(path.parent_path(), O_RDONLY | O_DIRECTORY);
    if (!directory) {
      return open_error(path.parent_path());
    }
    return replace_file(std::move(directory), path.filename(), label(path), request.attributes);
  }

 private:
  /// Leaves the reason for a failure in errno.
  [[nodiscard]] Fd open(const fs::path& path, int flags) const {
    open_how how{.flags = static_cast<std::uint64_t>(flags | O_CLOEXEC),
                 .mode = 0,
                 .resolve = RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS};
    long file = -1;
    // EAGAIN: a rename somewhere kept the kernel from proving that `..` stayed inside.
    int attempts = open_attempts;
    do {
      file =
          ::syscall(SYS_openat2, root_.get(), path.empty() ? "." : path.c_str(), &how, sizeof how);
    } while (file < 0 && errno == EAGAIN && --attempts > 0);
    return Fd(static_cast<int>(file));
  }

  [[nodiscard]] Error open_error(const fs::path& path) const {
    const int number = errno;
    if (number == EXDEV) {
      return fail(Errc::access_denied, "{} leads out of the export {}; name a file inside it",
                  quote(path.native()), quote(name_));
    }
    if (number == ENOSYS) {
      return fail(Errc::system, "exports need openat2; run railyardd on Linux 5.6 or later");
    }
    return system_error(fmt::format("open {}", quote(label(path))), number);
  }

  [[nodiscard]] std::string label(const fs::path& path) const {
    return fmt::format("{}/{}", name_, path.native());
  }

  const Fd& root_;
  std::string_view name_;
};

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
  Fd directory(::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!directory) {
    const int number = errno;
    return fail(Errc::bad_config, "cannot open {}: {}; name a directory, as DIR or DIR,rw",
                quote(path), errno_text(number));
  }
  return Export{.directory = std::move(directory), .writable = writable};
}

Status Exports::allocate(Node& node) {
  for (auto& [name, target] : exports_) {
    if (!target.directory) {
      auto region = node.allocate(target.memory_size);
      if (!region) {
        return fail(region.error().code(), "--export {}: {}", quote(name), region.error().detail());
      }
      target.memory = std::move(*region);
    }
  }
  return {};
}

OpenFile Exports::open(const Open& request) const {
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
  if (!target.directory) {
    return open_memory(target.memory.bytes().first(target.memory_size), request);
  }
  const Tree tree(target.directory, name);
  return request.for_writing ? tree.replace(request.path, request) : tree.read(request.path);
}

}  // namespace railyard::files
