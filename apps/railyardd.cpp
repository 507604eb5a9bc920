// railyardd: a node that answers pings and railyard-perf, and serves exports.

#include <unistd.h>

#include <csignal>
#include <deque>

#include <railyard/railyard.hpp>

#include "base/line_queue.hpp"
#include "base/log.hpp"
#include "base/nid.hpp"
#include "base/text.hpp"
#include "common/command_line.hpp"
#include "common/json.hpp"
#include "common/systemd.hpp"
#include "files/server.hpp"
#include "perf/server.hpp"

namespace railyard::apps {
namespace {

constexpr Duration drain_time = std::chrono::seconds(3);

/// Threads inherit the mask, so this comes before any is started.
sigset_t block_signals() {
  sigset_t signals{};
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::sigaddset(&signals, SIGHUP);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

/// Unlike other nodes, the daemon has a port and a name that people can guess, and it keeps the
/// host's InfiniBand paths.
Result<Node> start_node(Config config) {
  const auto listen =
      Endpoint::parse(config.is_set("listen") ? config.get("listen") : "127.0.0.1", default_port);
  if (!listen) {
    return listen.error();
  }
  // Left alone if it is whole, so that an error still names the line that it came from.
  const bool whole = config.is_set("listen") && listen->to_string() == config.get("listen");
  if (auto set = whole ? Status() : config.set("listen", listen->to_string()); !set) {
    return set.error();
  }
  if (auto set = config.is_set("share-paths") ? Status() : config.set("share-paths", "true");
      !set) {
    return set.error();
  }
  if (config.is_set("name")) {
    return Node::start(config);
  }
  const auto start_as = [&](const std::string& name) {
    const Status set = config.set("name", name);
    return set ? Node::start(config) : set.error();
  };
  auto node = start_as(default_node_name);
  if (node || node.error().code() != Errc::in_use ||
      node.error().detail().find("name") == std::string_view::npos) {
    return node;
  }
  const std::string name = fmt::format("{}-{}", default_node_name, ::getpid());
  auto renamed = start_as(name);
  if (renamed) {
    log(LogLevel::warning, "another node is called '{}', so this one is '{}'; choose with --name",
        default_node_name, name);
  }
  return renamed;
}

Status add_exports(const Config& config, files::Exports& exports) {
  const std::string specs = config.get("export");
  for (const std::string_view spec : split(specs, '\n')) {
    if (const Status added = spec.empty() ? Status() : exports.add(spec); !added) {
      const std::string origin = config.origin("export");
      return fail(added.error().code(), "{}{}{}", origin, origin.empty() ? "" : ": ",
                  added.error().detail());
    }
  }
  return {};
}

std::string event_line(std::string_view event, const Node& node) {
  return Json::object({{"event", event}, {"address", node.address()}}).dump();
}

/// Whoever reads standard output may stop, and the daemon must still take its signals.
LineQueue& standard_output() {
  static auto* const queue =
      new LineQueue([](const LineQueue::Line& line) { write_line(STDOUT_FILENO, line.text); },
                    [](std::size_t count) {
                      log(LogLevel::warning,
                          "{} lines were dropped, because standard output was not read", count);
                    });
  return *queue;
}

void reload(Node& node, bool json) {
  notify_systemd("RELOADING=1");
  if (const Status reloaded = node.reload_cluster_keys()) {
    standard_output().push({json ? event_line("reloaded", node) : "reloaded"});
  } else {
    log(LogLevel::error, "keeping the keys that were in use: {}", reloaded.error().detail());
  }
  notify_systemd("READY=1");
}

Status serve(Arguments& arguments, const sigset_t& signals) {
  files::Exports exports;
  if (auto added = add_exports(arguments.config(), exports); !added) {
    return added;
  }
  auto node = start_node(arguments.config());
  if (auto allocated = node ? exports.allocate(*node) : node.error(); !allocated) {
    return allocated;
  }
  perf::Server perf_server(*node);
  std::deque<files::Server> file_servers;
  while (file_servers.size() < node->worker_count()) {
    file_servers.emplace_back(exports);
  }

  Status launched = node->launch([&](const Worker& worker) {
    perf_server.install(worker);
    file_servers[worker.index()].install(worker);
  });
  if (launched) {
    const bool json = arguments.has("--json");
    flush_log();  // Whoever sees "ready" has seen the warnings of the start.
    standard_output().push({json ? event_line("ready", *node) : "ready " + node->address()});
    notify_systemd("READY=1");
    for (int received = 0; ::sigwait(&signals, &received) == 0 && received == SIGHUP;) {
      reload(*node, json);
    }
    notify_systemd("STOPPING=1");
  }
  if (const Status drained = node->shutdown(after(drain_time)); !drained) {
    log(LogLevel::warning, "stopped before everything had ended: {}", drained.error().detail());
  }
  return launched;
}

Status run_daemon(Arguments& arguments) {
  const sigset_t signals = block_signals();
  (void)std::signal(SIGPIPE, SIG_IGN);  // Whoever reads standard error may go away.
  Status served = serve(arguments, signals);
  standard_output().flush();
  if (!served) {
    ::pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);  // Printing the error can block.
  }
  return served;
}

}  // namespace
}  // namespace railyard::apps

int main(int argc, char** argv) {
  using namespace railyard::apps;
  const Command command{
      .name = "", .help = "", .options = {json_option}, .run = run_daemon, .is_daemon = true};
  return run_program(
      "railyardd",
      "A Railyard node that answers pings and railyard-perf, and serves exports.\n"
      "Unless told otherwise, its port is 7988, its name 'default', and it has --share-paths.\n"
      "SIGHUP makes it read its key file again.",
      {&command, 1}, argc, argv);
}
