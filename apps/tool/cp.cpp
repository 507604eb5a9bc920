#include <atomic>
#include <csignal>
#include <filesystem>

#include <railyard/node.hpp>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/interrupts.hpp"
#include "common/json.hpp"
#include "common/output.hpp"
#include "files/client.hpp"
#include "tool/commands.hpp"

namespace railyard::apps {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view scheme = "ry://";

/// `ry://PEER/EXPORT[/PATH]`.
struct Remote {
  std::string peer;
  std::string export_name;
  std::string path;
};

Result<Remote> parse_remote(std::string_view url) {
  std::string_view rest = url.substr(scheme.size());
  const auto next_part = [&rest] {
    const std::string_view part = rest.substr(0, rest.find('/'));
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
    return std::string(part);
  };
  Remote remote{next_part(), next_part(), std::string(rest)};
  if (remote.peer.empty() || remote.export_name.empty()) {
    return fail(Errc::bad_config, "{} is incomplete; write ry://PEER/EXPORT/PATH", quote(url));
  }
  return remote;
}

Error cannot_open(const fs::path& path) {
  const int number = errno;
  return system_error(fmt::format("open {}", quote(path.native())), number);
}

files::OpenFile open_source(const fs::path& path) {
  Fd file(::open(path.c_str(), files::read_flags));
  if (!file) {
    return cannot_open(path);
  }
  return files::read_file(std::move(file), path);
}

files::OpenFile open_destination(fs::path path, const fs::path& source_name,
                                 files::Attributes attributes) {
  std::error_code unknown;  // whatever is wrong with the path, opening it will say
  if (!path.has_filename() || fs::is_directory(path, unknown)) {
    path /= source_name;
  }
  if (fs::path target = fs::canonical(path, unknown); !unknown && fs::is_symlink(path, unknown)) {
    path = std::move(target);
  }
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  Fd directory(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory) {
    return cannot_open(parent);
  }
  return files::replace_file(std::move(directory), path.filename(), path, attributes);
}

/// Returns the file's size, as `download` does.
Result<std::uint64_t> upload(files::Client& client, const fs::path& local, const Remote& remote) {
  const auto source = open_source(local);
  if (!source) {
    return source.error();
  }
  const files::Attributes attributes = (*source)->attributes();
  const auto opened =
      client.open({true, remote.export_name, remote.path, local.filename(), attributes});
  const Status copied = opened ? client.upload(**source, opened->handle) : opened.error();
  return copied ? Result<std::uint64_t>(attributes.size) : copied.error();
}

Result<std::uint64_t> download(files::Client& client, const fs::path& local, const Remote& remote) {
  const auto opened = client.open({false, remote.export_name, remote.path});
  if (!opened) {
    return opened.error();
  }
  const fs::path source = remote.path.empty() ? remote.export_name : remote.path;
  const auto destination = open_destination(local, source.filename(), opened->attributes);
  const Status copied =
      destination ? client.download(opened->handle, **destination) : destination.error();
  return copied ? Result<std::uint64_t>(opened->attributes.size) : copied.error();
}

void report(std::uint64_t bytes, Duration time, bool json) {
  const double seconds = to_seconds(time);
  print_line(json ? Json::object({{"bytes", bytes}, {"seconds", seconds}}).dump()
                  : fmt::format("copied {} in {} ({})", format_size(bytes), format_duration(time),
                                format_bandwidth(static_cast<double>(bytes) / seconds)));
}

Status copy(Arguments& arguments) {
  const std::string& source = arguments.text("SRC");
  const std::string& destination = arguments.text("DST");
  const bool uploading = destination.starts_with(scheme);
  if (uploading == source.starts_with(scheme) || source.empty() || destination.empty()) {
    return fail(Errc::bad_config,
                "one of SRC and DST must be a local path, and the other ry://PEER/EXPORT/PATH");
  }
  const auto remote = parse_remote(uploading ? destination : source);
  auto node = remote ? Node::start(arguments.config()) : remote.error();
  if (!node) {
    return node.error();
  }
  const Clock::time_point start = Clock::now();
  const auto worker = node->attach();
  const auto session = worker ? worker->connect(remote->peer) : worker.error();
  if (!session) {
    return session.error();
  }
  files::Client client(*worker, *session, catch_interrupts({SIGINT, SIGTERM, SIGHUP}));
  const auto bytes =
      uploading ? upload(client, source, *remote) : download(client, destination, *remote);
  if (!bytes) {
    return blame(remote->peer, bytes.error());
  }
  report(*bytes, Clock::now() - start, arguments.has("--json"));
  return {};
}

}  // namespace

Command cp_command() {
  return {"cp",
          "Copy a file to or from an export of a railyardd",
          {{.names = "SRC",
            .placeholder = "",
            .help = "A path, or ry://PEER/EXPORT/PATH",
            .required = true},
           {.names = "DST",
            .placeholder = "",
            .help = "The other of the two; in a directory, the file keeps its name",
            .required = true},
           json_option},
          copy};
}

}  // namespace railyard::apps
