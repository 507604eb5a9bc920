#include "monitor/prometheus.hpp"

#include <prometheus/text_serializer.h>

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/text.hpp"
#include "monitor/figures.hpp"

namespace railyard {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using Families = std::vector<prometheus::MetricFamily>;

/// Prometheus wants base units.
struct BaseUnit {
  std::string_view ours;
  std::string_view theirs;
  double divisor = 1;
};

BaseUnit base_unit_of(std::string_view name) {
  constexpr std::array units{BaseUnit{"_ns", "_seconds", 1e9}, BaseUnit{"_percent", "_ratio", 100}};
  const auto* const found =
      std::ranges::find_if(units, [&](const BaseUnit& unit) { return name.ends_with(unit.ours); });
  return found != units.end() ? *found : BaseUnit{};
}

prometheus::MetricFamily family_of(std::string_view scope, const Figure& figure) {
  const BaseUnit unit = base_unit_of(figure.name);
  const bool counts = figure.kind == Figure::Kind::counter;
  return {fmt::format("railyard_{}_{}{}{}", scope,
                      figure.name.substr(0, figure.name.size() - unit.ours.size()), unit.theirs,
                      counts ? "_total" : ""),
          std::string(figure.help),
          counts ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge,
          {}};
}

Labels labels_of(const NodeStatus& node) { return {{"node", node.name}}; }

Labels labels_of(const NodeStatus::Rail& rail) {
  return {{"rail", rail.nid}, {"driver", rail.driver}, {"device", printable(rail.device)}};
}

Labels labels_of(const NodeStatus::Peer& peer) {
  return {{"peer", std::to_string(peer.id)}, {"address", peer.address}, {"name", peer.name}};
}

Labels labels_of(const NodeStatus::Lane& lane) {
  return {{"lane", std::to_string(lane.id)},
          {"peer", std::to_string(lane.peer)},
          {"worker", std::to_string(lane.worker)},
          {"rail", lane.local_nid},
          {"peer_rail", lane.peer_nid},
          {"encrypted", lane.encrypted ? "true" : "false"}};
}

Labels labels_of(const NodeStatus::Worker& worker) {
  return {{"worker", std::to_string(worker.index)}};
}

struct HandlerOfWorker : NodeStatus::Handler {
  unsigned worker = 0;
};

Labels labels_of(const HandlerOfWorker& handler) {
  return {{"handler", std::to_string(handler.id)},
          {"kind", handler.kind},
          {"worker", std::to_string(handler.worker)}};
}

std::vector<HandlerOfWorker> handlers_of(const NodeStatus& status) {
  std::vector<HandlerOfWorker> handlers;
  for (const NodeStatus::Worker& worker : status.workers) {
    for (const NodeStatus::Handler& handler : worker.handlers) {
      handlers.push_back({handler, worker.index});
    }
  }
  return handlers;
}

Labels labels_of(const NodeStatus::Gpu& gpu) { return {{"gpu", gpu.name}, {"pci", gpu.pci}}; }

/// Adds a metric family for each figure, with a sample for each of `parts`.
template <class Part>
void add_scope(Families& families, std::string_view scope, std::span<const Part> parts) {
  const std::size_t first = families.size();
  for (const Part& part : parts) {
    const Labels labels = labels_of(part);
    std::size_t index = first;
    for (const Figure& figure : figures_of(part)) {
      if (index == families.size()) {
        families.push_back(family_of(scope, figure));
      }
      prometheus::ClientMetric& sample = families[index++].metric.emplace_back();
      sample.label = labels;
      sample.counter.value = sample.gauge.value =
          static_cast<double>(figure.value) / base_unit_of(figure.name).divisor;
    }
  }
}

}  // namespace

std::string to_prometheus(const NodeStatus& status) {
  Families families;
  add_scope(families, "node", std::span(&status, 1));
  add_scope(families, "rail", std::span(status.rails));
  add_scope(families, "worker", std::span(status.workers));
  add_scope<HandlerOfWorker>(families, "handler", handlers_of(status));
  add_scope(families, "peer", std::span(status.peers));
  add_scope(families, "lane", std::span(status.lanes));
  add_scope(families, "gpu", std::span(status.gpus));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace railyard
