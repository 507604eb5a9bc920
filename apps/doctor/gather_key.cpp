#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "config/settings.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {
namespace {

bool can_make(std::filesystem::path path) {
  while (::access(path.c_str(), F_OK) != 0 && errno == ENOENT && path.has_relative_path()) {
    path = path.parent_path();
  }
  return ::access(path.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

KeyFacts gather_key(const Config& config) {
  using enum KeyFacts::Source;
  const Settings settings = apply_settings(config).value();
  if (settings.no_auth || config.is_set("key")) {
    return {.source = settings.no_auth ? none : setting};
  }
  KeyFacts facts{.source = named_file, .path = settings.key_file};
  if (facts.path.empty()) {
    facts.source = default_file;
    facts.path = default_key_path();
  }
  struct stat file{};
  facts.exists = ::stat(facts.path.c_str(), &file) == 0;
  facts.mode = file.st_mode & ACCESSPERMS;
  if (!facts.exists && facts.source == default_file) {
    facts.can_be_made = can_make(facts.path);  // and resolving the settings would make it
  } else if (!S_ISFIFO(file.st_mode)) {        // which can be read only once, by the node
    const auto resolved = resolve_settings(config);
    facts.usable = resolved ? Status() : resolved.error();
  }
  return facts;
}

}  // namespace railyard::doctor
