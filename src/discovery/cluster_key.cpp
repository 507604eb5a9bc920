#include "discovery/cluster_key.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include <sodium.h>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t shortest_secret = 16;
constexpr std::size_t largest_key_file = 64 * kib;

const unsigned char* as_unsigned(Bytes bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

std::string_view secret_in(std::string_view content) {
  const auto is_text = [](std::string_view line) {
    std::string plain(line);
    std::erase(plain, '\t');
    return printable(plain) == plain;
  };
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  const auto lines = split(
      content.substr(content.starts_with(byte_order_mark) ? byte_order_mark.size() : 0), '\n');
  if (!std::ranges::all_of(lines, is_text)) {
    return content;
  }
  const auto found = std::ranges::find_if(
      lines, [](std::string_view line) { return !line.empty() && !line.starts_with('#'); });
  return found == lines.end() ? std::string_view() : *found;
}

fs::path configuration_folder() {
  if (const char* const named = std::getenv("XDG_CONFIG_HOME"); named != nullptr && *named == '/') {
    return named;
  }
  if (const char* const home = std::getenv("HOME"); home != nullptr && *home == '/') {
    return fs::path(home) / ".config";
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4 * kib> room{};
  ::getpwuid_r(::geteuid(), &entry, room.data(), room.size(), &found);
  return fs::path(found != nullptr ? found->pw_dir : "/nonexistent") / ".config";
}

/// Through a link, so that nodes starting together all read the same, whole file.
int create_key_file(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string temporary = path.string() + ".XXXXXX";
  const Fd file(::mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) {
    return ignored ? ignored.value() : errno;
  }
  std::array<char, 2 * sizeof(Digest) + 1> line{};
  const auto secret = random_value<Digest>();
  ::sodium_bin2hex(line.data(), line.size(), as_unsigned(secret), secret.size());
  line.back() = '\n';
  errno = ENOSPC;
  const bool made = ::write(file.get(), line.data(), line.size()) == std::ssize(line) &&
                    ::fsync(file.get()) == 0 &&
                    (::link(temporary.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = made ? 0 : errno;
  ::unlink(temporary.c_str());
  return error;
}

}  // namespace

Digest authenticate(const Digest& key, std::string_view label, std::initializer_list<Bytes> parts) {
  crypto_generichash_state state;
  ::crypto_generichash_init(&state, as_unsigned(key), key.size(), sizeof(Digest));
  const auto absorb = [&state](Bytes part) {
    const std::uint64_t size = part.size();
    ::crypto_generichash_update(&state, as_unsigned(bytes_of(size)), sizeof size);
    ::crypto_generichash_update(&state, as_unsigned(part), size);
  };
  absorb(as_bytes(label));
  std::ranges::for_each(parts, absorb);
  Digest digest;
  ::crypto_generichash_final(&state, reinterpret_cast<unsigned char*>(digest.data()),
                             digest.size());
  return digest;
}

bool same_secret(Bytes first, Bytes second) {
  return first.size() == second.size() &&
         ::sodium_memcmp(first.data(), second.data(), first.size()) == 0;
}

Result<Digest> cluster_key_from(std::string_view secret, std::string_view source) {
  if (secret.size() < shortest_secret) {
    return fail(Errc::bad_config,
                "{} has {} bytes of secret, and needs {}; make one with `openssl rand -hex 32`",
                source, secret.size(), shortest_secret);
  }
  return authenticate({}, "cluster key", {as_bytes(secret)});
}

Result<Digest> read_cluster_key(const std::string& path) {
  const auto content = read_small_file(path, largest_key_file);
  if (!content) {
    return fail(Errc::auth_failed, "key file: {}; copy it from another node, or use --no-auth",
                content.error().detail());
  }
  return cluster_key_from(secret_in(*content), "the key file " + quote(path));
}

Result<Digest> default_cluster_key() {
  const fs::path path = configuration_folder() / "railyard" / "key";
  if (::access(path.c_str(), F_OK) != 0) {
    if (const int error = create_key_file(path); error != 0) {
      return fail(Errc::system, "cannot make the key file {}: {}; name one with --key-file",
                  quote(path.string()), errno_text(error));
    }
  }
  return read_cluster_key(path);
}

}  // namespace railyard
