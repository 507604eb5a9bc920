#include <atomic>
#include <csignal>

#include <railyard/node.hpp>

#include "base/text.hpp"
#include "base/units.hpp"
#include "common/interrupts.hpp"
#include "common/json.hpp"
#include "common/output.hpp"
#include "files/client.hpp"
#include "files/disk.hpp"
#include "tool/commands.hpp"
#include "tool/cp_display.hpp"

namespace railyard::apps {
namespace {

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

/// What the source is called in a directory. As with cp, `DIR/.` stands for what is in `DIR`.
std::string name_in_directory(const files::Begin& source) {
  const std::string path = files::join_path(source.export_name, source.path);
  const std::string_view name =
      files::name_of(std::string_view(path).substr(0, path.find_last_not_of('/') + 1));
  return std::string(name.empty() || name == ".." ? "." : name);
}

void report(const files::Progress& progress, Duration time, const Node& node, bool json) {
  const double seconds = to_seconds(time);
  const std::uint64_t bytes = progress.sent_bytes + progress.kept_bytes;
  if (json) {
    std::vector<Json> rails;
    for (const auto& [nid, carried] : bytes_by_rail(node)) {
      rails.push_back(Json::object({{"nid", nid}, {"bytes", carried}}));
    }
    print_line(Json::object({{"bytes", bytes},
                             {"seconds", seconds},
                             {"files", progress.files},
                             {"left_out", progress.left_out},
                             {"sent_bytes", progress.sent_bytes},
                             {"rails", Json::array(rails)}})
                   .dump());
    return;
  }
  const std::string kept = format_size(progress.kept_bytes);
  print_line(fmt::format("copied {}{} in {} ({}){}",
                         progress.files == 1 ? "" : fmt::format("{} files, ", progress.files),
                         format_size(bytes), format_duration(time),
                         format_bandwidth(static_cast<double>(progress.sent_bytes) / seconds),
                         progress.kept_bytes == 0 ? "" : "; " + kept + " was there already"));
}

/// With the display, and until a signal comes.
Result<files::Progress> copy_in_view(Node& node, const std::string& peer, files::Job job,
                                     std::string_view source) {
  // It sleeps between batches, so it has no use for a CPU of its own.
  const auto worker = node.attach(Pinning::leave);
  const auto session = worker ? worker->connect(peer) : worker.error();
  if (!session) {
    return session.error();
  }
  CopyDisplay display(node);
  const std::atomic<bool>& interrupted = catch_interrupts({SIGINT, SIGTERM, SIGHUP});
  job.on_progress = [&](const files::Progress& progress) {
    display.update(progress);
    return interrupted ? fail(Errc::cancelled, "the copy was interrupted; run it again to resume")
                       : Status();
  };
  job.on_left_out = [&](const files::Entry& entry) {
    display.note(fmt::format("left out {}: {}",
                             files::quote_path(files::join_path(source, entry.path)), entry.text));
  };
  const auto progress = files::copy(*worker, *session, job);
  return progress ? progress : blame(peer, progress.error());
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
  const bool recursive = arguments.has("--recursive");
  const files::Begin far{uploading, recursive, remote->export_name, remote->path};
  const files::Begin near{!uploading, recursive, "", uploading ? source : destination};
  files::Job job{uploading ? near : far, uploading ? far : near};
  job.source.follow_links = arguments.has("--dereference");
  job.destination.source_name = name_in_directory(job.source);

  const Clock::time_point start = Clock::now();
  const auto progress = copy_in_view(*node, remote->peer, std::move(job), source);
  if (!progress) {
    return progress.error();
  }
  report(*progress, Clock::now() - start, *node, arguments.has("--json"));
  if (progress->left_out > 0) {
    return fail(Errc::invalid_argument, "all was copied but the {} named above",
                progress->left_out == 1 ? "entry" : fmt::format("{} entries", progress->left_out));
  }
  return {};
}

}  // namespace

Command cp_command() {
  return {"cp",
          "Copy a file or a directory to or from an export of a railyardd",
          {{.names = "SRC",
            .placeholder = "",
            .help = "A path, or ry://PEER/EXPORT/PATH",
            .required = true},
           {.names = "DST",
            .placeholder = "",
            .help = "The other of the two; in a directory, SRC keeps its name",
            .required = true},
           {"-r,--recursive", "", "Copy a directory and all that is in it"},
           {"-L,--dereference", "",
            "Follow links that lead out of the directory, and copy what they lead to"},
           json_option},
          copy,
          "Success means that all is on disk. To resume a copy, give the same command again.\n"
          "DIR/. copies what is in DIR. Write a name that begins with a dash as ./-NAME."};
}

}  // namespace railyard::apps
