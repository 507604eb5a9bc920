#pragma once

#include <deque>

#include <railyard/status.hpp>

#include "discovery/card.hpp"
#include "node/settings.hpp"
#include "rails/selection.hpp"
#include "session/host.hpp"

namespace railyard {

/// A node's rails and each worker's ports on them: the one place that names drivers. A rail keeps
/// its index for good. The slow path owns it.
class RailSet : Immovable {
 public:
  RailSet(const Settings& settings, pmd::RailContext context)
      : settings_(settings), context_(std::move(context)) {}

  Status open();

  [[nodiscard]] pmd::Rail& at(unsigned index) const { return *rails_.at(index).rail; }
  [[nodiscard]] unsigned index_of(const pmd::Rail& rail) const;
  [[nodiscard]] std::vector<std::shared_ptr<pmd::Registrar>> registrars() const;
  [[nodiscard]] std::vector<NodeStatus::Rail> status() const;

  /// The rails to show, and to use with, a peer that was found over `route`.
  std::vector<unsigned> visible(const pmd::Route& route);
  /// Best first, and never empty.
  Result<std::vector<RailPair>> pairs_with(const NodeCard& peer, const pmd::Route& route);
  /// Opens the worker's queues on first use, and sends them to it.
  Result<RailPort> port(unsigned rail, const std::shared_ptr<SessionHost>& worker, int numa_node);
  /// Takes a connection to the discovery port if it is a TCP lane.
  bool adopt(std::string_view magic, Fd socket);

 private:
  struct Entry {
    std::unique_ptr<pmd::Rail> rail;
    unsigned priority = 0;
    /// Of a TCP rail that was opened because discovery used this address.
    std::optional<SocketAddress> follows{};
    std::map<unsigned, RailPort> ports{};
  };

  Status open(const RailSpec& spec);
  unsigned default_tcp_rail(const SocketAddress& local);

  const Settings& settings_;
  pmd::RailContext context_;
  std::deque<Entry> rails_;
  unsigned turn_ = 0;
};

}  // namespace railyard
