#include "doctor/examine.hpp"

#include <unistd.h>

#include "base/text.hpp"
#include "common/command_line.hpp"
#include "config/settings.hpp"
#include "discovery/own_address.hpp"
#include "doctor/gather.hpp"
#include "doctor/judge.hpp"
#include "doctor/trial_node.hpp"

namespace railyard::doctor {
namespace {

// A node's own connect-timeout is made for riding out trouble, not for finding it.
constexpr Duration default_patience = std::chrono::seconds(2);

Requirements requirements_of(const Config& config, const Settings& settings) {
  return {.nets = settings.nets,
          .eal = eal_memory_for(config.eal_arguments(), settings.eal_needs()),
          .workers = settings.workers,
          .receive_credits = settings.session.credit_pool,
          .send_credits = settings.send_credits,
          .gpu_memory = settings.gpu_memory,
          .gpu_mapping = settings.gpu_mapping,
          .share_paths = settings.paths.share,
          .encrypt = settings.encrypt};
}

/// The node that `config` names, unless it describes other workers than that one's.
std::string node_meant_by(const Config& config) {
  if (!config.eal_arguments().empty()) {
    return {};
  }
  if (config.is_set("name")) {
    return config.get("name");
  }
  return config.is_set("workers") ? "" : apps::default_node_name;
}

/// They have been read. The trial node would take from them again what it is meant to go without.
void forget_variables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("RAILYARD_")) {
      names.emplace_back(split(*entry, '=').front());
    }
  }
  for (const std::string& name : names) {
    ::unsetenv(name.c_str());
  }
}

Status try_port(const Endpoint& listen) {
  const auto socket = listen_at(listen);
  return socket ? Status() : socket.error();
}

struct NodeSetup {
  Config config;
  Settings settings;
  Topology topology;
};

Result<NodeSetup> setup_of(const Config& config) {
  auto settings = apply_settings(config);
  auto topology = settings ? Topology::load(settings->topology) : settings.error();
  if (!topology) {
    return topology.error();
  }
  return NodeSetup{config, std::move(*settings), std::move(*topology)};
}

/// The node's part of the facts, and the peer's.
void try_node(const Request& request, const NodeSetup& setup, Examination& examination) {
  const auto& [config, settings, topology] = setup;
  Facts& facts = examination.facts;
  const std::string name = node_meant_by(config);
  const auto running = name.empty() ? Error(Errc::unreachable) : query_status(name);

  const Duration patience =
      config.is_set("connect-timeout") ? settings.discovery.connect_timeout : default_patience;
  auto node = start_trial_node(config, {facts.key.is_ready(), patience}, facts.node.warnings);
  const auto status = node ? node->status() : node.error();
  if (status) {
    facts.node.rails = status->rails;
    facts.shared_subnets = gather_subnets(status->rails);
  } else {
    facts.node.started = status.error();
  }
  if (settings.listen.port != 0 && !running) {
    facts.node.port_free = try_port(settings.listen);
  }
  const std::string described =
      running ? *running : to_json(status ? *status : intended_workers(config, settings.workers));
  facts.layout = gather_layout(described, topology, settings.topology.numa_range);
  facts.layout.running_node = running ? name : "";

  if (!request.peer.empty()) {
    // Not over shared memory where that would be the end of this process.
    examination.matrix =
        node ? try_pairs(*node, {request.peer, request.peer_worker, patience,
                                 facts.attach.killed && uses_attach(settings.nets)})
             : Matrix{.address = request.peer, .discovered = Error(Errc::shut_down)};
  }
}

}  // namespace

Examination examine(const Request& request) {
  Examination examination;
  Facts& facts = examination.facts;
  forget_variables();
  facts.attach = try_attach();

  const auto given = request.loaded ? setup_of(request.config) : request.loaded.error();
  Config defaults;
  defaults.set_eal_arguments(request.config.eal_arguments());
  const NodeSetup setup = given ? *given : setup_of(defaults).value();
  facts.requirements = requirements_of(setup.config, setup.settings);
  facts.requirements.file = request.config.get("config");
  facts.requirements.valid = given ? Status() : given.error();

  facts.key = gather_key(setup.config);
  facts.memory = gather_memory(facts.requirements.eal);
  facts.rdma = gather_rdma(setup.topology);
  if (facts.requirements.gpu_memory != GpuMemory::off) {
    facts.gpu = gather_gpus(setup.topology, facts.rdma);
  }
  try_node(request, setup, examination);
  return examination;
}

}  // namespace railyard::doctor
