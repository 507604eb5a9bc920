// railyardd: a node that answers pings and railyard-perf, and serves exports.

#include <unistd.h>

#include <csignal>
#include <deque>

#include <railyard/railyard.hpp>

#include "base/log.hpp"
#include "base/nid.hpp"
#include "common/command_line.hpp"
#include "common/output.hpp"
#include "files/server.hpp"
#include "perf/server.hpp"

namespace railyard::apps {
namespace {

constexpr Duration drain_time = std::chrono::seconds(3);

/// Threads inherit the mask, so this comes before any is started.
sigset_t block_stop_signals() {
  sigset_t signals{};
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

/// Unlike other nodes, the daemon has a port and a name that people can guess, and it keeps the
/// host's InfiniBand paths.
Result<Node> start_node(Config config) {
  const auto listen =
      Endpoint::parse(config.is_set("listen") ? config.get("listen") : "127.0.0.1", default_port);
  if (auto set = listen ? config.set("listen", listen->to_string()) : listen.error(); !set) {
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

Status serve(Arguments& arguments) {
  const sigset_t stop_signals = block_stop_signals();
  (void)std::signal(SIGPIPE, SIG_IGN);  // whoever reads the log may go away

  files::Exports exports;
  for (const std::string& spec : arguments.all("--export")) {
    if (auto added = exports.add(spec); !added) {
      return added;
    }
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
    print_line(fmt::format("ready {}", node->address()));
    int received = 0;
    ::sigwait(&stop_signals, &received);
  }
  if (const Status drained = node->shutdown(after(drain_time)); !drained) {
    log(LogLevel::warning, "stopped before everything had ended: {}", drained.error().detail());
  }
  return launched;
}

}  // namespace
}  // namespace railyard::apps

int main(int argc, char** argv) {
  using namespace railyard::apps;
  const Command command{
      .name = "",
      .help = "",
      .options = {{"--export", "NAME=DIR[,rw]|NAME=mem:SIZE",
                   "Serve a directory, read-only unless rw, or memory; may be repeated"}},
      .run = serve};
  return run_program(
      "railyardd",
      "A Railyard node that answers pings and railyard-perf, and serves exports.\n"
      "Unless told otherwise, its port is 7988, its name 'default', and it has --share-paths.",
      {&command, 1}, argc, argv);
}
