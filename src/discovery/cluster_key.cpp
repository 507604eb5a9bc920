#include "discovery/cluster_key.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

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
/// Says that the rest of a line is a secret, whatever it looks like.
constexpr std::string_view literal_prefix = "literal:";

/// A comment begins a line, or follows a blank.
std::string_view without_comment(std::string_view line) {
  return line.starts_with('#') ? ""
                               : trim(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
}

/// Hexadecimal digits in groups, as in a UUID, count too.
bool is_hex(std::string_view line) {
  line.remove_prefix(line.starts_with("0x") ? 2 : 0);
  return !line.starts_with('-') &&
         line.find_first_not_of("0123456789abcdefABCDEF-") == std::string_view::npos;
}

/// Whether an encoder of base64 with these last two digits could have written it, padded or not.
bool decodes(std::string_view line, std::string_view last_digits) {
  const std::string alphabet =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789" + std::string(last_digits);
  const std::string_view digits = line.substr(0, line.find_last_not_of('=') + 1);
  const std::size_t spare_bits = digits.size() * 6 % 8;
  const std::size_t padding = line.size() - digits.size();
  return !digits.empty() && digits.find_first_not_of(alphabet) == std::string_view::npos &&
         spare_bits != 6 && alphabet.find(digits.back()) % (1U << spare_bits) == 0 &&
         (padding == 0 || padding == spare_bits / 2);
}

/// A row of slashes or a name such as `production-key-2` decodes too, but random bytes give letters
/// of both cases, and a generated password gives at least letters and digits.
bool is_base64(std::string_view line) {
  const auto count = [line](char first, char last) {
    return std::ranges::count_if(line, [&](char each) { return each >= first && each <= last; });
  };
  const auto upper = count('A', 'Z');
  const auto lower = count('a', 'z');
  const auto digits = count('0', '9');
  const bool mixed =
      (upper > 0 && lower > 0) || (digits > 0 && upper + lower + digits == std::ssize(line));
  return mixed && (decodes(line, "+/") || decodes(line, "-_"));
}

bool is_encoded_secret(std::string_view line) {
  return line.size() >= shortest_secret && (is_hex(line) || is_base64(line));
}

bool is_foreign_comment(std::string_view line) {
  constexpr std::array<std::string_view, 7> marks = {"//", "/*", ";", ";;", "--", "%", "<!--"};
  return std::ranges::count(marks, line.substr(0, line.find_first_of(" \t"))) != 0;
}

std::ptrdiff_t count_secrets(std::span<const std::string_view> lines) {
  return std::ranges::count_if(lines, [](std::string_view line) { return !line.empty(); });
}

/// Each line without its comment, which may be in any encoding. A binary file gives none.
std::vector<std::string_view> secret_lines(std::string_view content) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  content.remove_prefix(content.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
  const auto is_control = [](unsigned char letter) {
    return letter < ' ' && letter != '\t' && letter != '\r' && letter != '\n';
  };
  const auto is_text = [](std::string_view line) {
    std::string plain(line);
    std::erase(plain, '\t');
    return printable(plain) == plain;
  };
  auto lines = split(content, content.find('\n') == std::string_view::npos ? '\r' : '\n');
  std::ranges::transform(lines, lines.begin(), without_comment);
  // A key beside a damaged line is no binary file, so that line is left to be refused.
  const bool is_binary =
      std::ranges::all_of(lines, is_text)
          ? std::ranges::any_of(content, is_control)
          : count_secrets(lines) < 2 || std::ranges::none_of(lines, is_encoded_secret);
  if (is_binary) {
    lines.clear();
  }
  return lines;
}

/// Windows PowerShell writes files in UTF-16. Taken for binary, such a file would be another key.
bool is_utf16(std::string_view content) {
  const auto zeros = static_cast<std::size_t>(std::ranges::count(content, '\0'));
  return (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff")) &&
         zeros > content.size() / 3;
}

Result<Digest> key_from(std::string_view secret, std::string_view source) {
  // The first line of every PEM file is the same.
  if (secret.size() < shortest_secret || secret.starts_with("-----")) {
    return fail(Errc::bad_config,
                "{} has {} bytes of secret, and needs {}; make one with `openssl rand -hex 32`",
                source, secret.starts_with("-----") ? 0 : secret.size(), shortest_secret);
  }
  return authenticate({}, "cluster key", {as_bytes(secret)});
}

/// Every key of a file opens the cluster, so a heading that anyone can guess must not become one.
/// A passphrase that stands alone needs no prefix, since it is the only thing that can be the key.
Result<Digest> key_from_line(std::string_view line, bool alone, std::string_view source) {
  if (line.starts_with(literal_prefix)) {
    return key_from(trim(line.substr(literal_prefix.size())), source);
  }
  auto key = key_from(line, source);
  if (key && (alone ? is_foreign_comment(line) : !is_encoded_secret(line))) {
    return fail(Errc::bad_config,
                "{} is neither hex nor base64; begin it with '#' if it is a comment, or with '{}' "
                "if it is a passphrase",
                source, literal_prefix);
  }
  return key;
}

/// The file gets its name by a hard link, so that nodes which start together all read the same,
/// whole file.
int create_key_file(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string temporary = path.string() + ".XXXXXX";
  const Fd file(::mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) {
    return ignored ? ignored.value() : errno;
  }
  std::string line;
  for (const std::byte each : random_value<Digest>()) {
    line += fmt::format("{:02x}", std::to_integer<unsigned>(each));
  }
  line += '\n';
  errno = ENOSPC;
  const bool made = ::write(file.get(), line.data(), line.size()) == std::ssize(line) &&
                    ::fsync(file.get()) == 0 &&
                    (::link(temporary.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = made ? 0 : errno;
  ::unlink(temporary.c_str());
  return error;
}

}  // namespace

Result<ClusterKeys> parse_cluster_keys(std::string_view content, std::string_view source) {
  if (is_utf16(content)) {
    return fail(Errc::bad_config, "{} is in UTF-16; save it as UTF-8", source);
  }
  const auto lines = secret_lines(content);
  const bool alone = count_secrets(lines) == 1;
  ClusterKeys keys;
  for (std::size_t index = 0; index < lines.size(); ++index) {
    if (lines[index].empty()) {
      continue;
    }
    const auto key =
        key_from_line(lines[index], alone, fmt::format("line {} of {}", index + 1, source));
    if (!key || keys.size() == most_keys) {
      return key ? fail(Errc::bad_config,
                        "{} has more than {} keys; remove those that no node uses", source,
                        most_keys)
                 : key.error();
    }
    keys.push_back(*key);
  }
  if (!keys.empty()) {
    return keys;
  }
  const auto key = key_from(lines.empty() ? content : "", source);
  return key ? Result<ClusterKeys>(ClusterKeys{*key}) : key.error();
}

Result<ClusterKeys> read_cluster_keys(const std::string& path) {
  const auto content = read_small_file(path, largest_key_file);
  if (!content) {
    return fail(Errc::auth_failed, "key file: {}; copy it from another node, or use --no-auth",
                content.error().detail());
  }
  return parse_cluster_keys(*content, "the key file " + quote(path));
}

std::string default_key_path() {
  const char* const named = std::getenv("XDG_CONFIG_HOME");
  return (named != nullptr && *named == '/' ? named : home_folder() / ".config") / "railyard/key";
}

Result<std::string> default_key_file() {
  const fs::path path = default_key_path();
  if (::access(path.c_str(), F_OK) != 0) {
    if (const int error = create_key_file(path); error != 0) {
      return fail(Errc::system, "cannot make the key file {}: {}; name one with --key-file",
                  quote(path.string()), errno_text(error));
    }
  }
  return path.string();
}

}  // namespace railyard
