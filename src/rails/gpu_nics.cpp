#include "rails/gpu_nics.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard {

Result<GpuNics> parse_gpu_nics(std::string_view text) {
  GpuNics parsed;
  if (trim(text).empty()) {
    return parsed;
  }
  for (const std::string_view entry : split(text, ',')) {
    const auto sides = split(entry, '=');
    const auto nics = split(sides.back(), '+');
    if (sides.size() != 2 || sides[0].empty() || std::ranges::count(nics, "") > 0) {
      return fail(Errc::bad_config,
                  "{} is not GPU=NIC; write it as in 0=mlx5_0+mlx5_1,0000:64:00.0=0000:60:00.0",
                  quote(entry));
    }
    parsed.choices.push_back({std::string(sides[0]), {nics.begin(), nics.end()}});
  }
  return parsed;
}

namespace topo {
namespace {

/// NICs, and the GPUs for which exactly these are the nearest.
struct NicPool {
  std::vector<PartId> nics;
  std::vector<std::size_t> gpus{};
  Route route;
};

/// Leaves out NICs that are not there for data, such as those that manage an NVLink fabric.
void drop_slow_nics(const Machine& machine, std::vector<PartId>& nics) {
  constexpr double slowest_ratio = 3;  // one PCIe generation apart is still a peer
  double fastest = 0;
  for (const PartId nic : nics) {
    fastest = std::max(fastest, machine.parts[nic].link_gb_per_s);
  }
  std::erase_if(nics, [&](PartId nic) {
    const double speed = machine.parts[nic].link_gb_per_s;
    return speed > 0 && speed * slowest_ratio < fastest;
  });
}

NicPool nearest_nics(const Machine& machine, PartId gpu) {
  NicPool pool;
  NicKind kind{};
  for (const PartId nic : machine.nics) {
    if (!machine.parts[nic].pci) {
      continue;
    }
    const std::pair rank(machine.parts[nic].nic_kind(), machine.route(gpu, nic));
    if (pool.nics.empty() || rank < std::pair(kind, pool.route)) {
      std::tie(kind, pool.route) = rank;
      pool.nics.clear();
    }
    if (rank == std::pair(kind, pool.route)) {
      pool.nics.push_back(nic);
    }
  }
  drop_slow_nics(machine, pool.nics);
  return pool;
}

/// Returns small pools first, since they lie within the large ones, whose GPUs have more choice.
std::vector<NicPool> find_pools(const Machine& machine) {
  std::map<std::tuple<std::size_t, Route, std::vector<PartId>>, NicPool> by_order;
  for (std::size_t gpu = 0; gpu < machine.gpus.size(); ++gpu) {
    const NicPool pool = nearest_nics(machine, machine.gpus[gpu]);
    if (!pool.nics.empty()) {
      by_order.try_emplace({pool.nics.size(), pool.route, pool.nics}, pool)
          .first->second.gpus.push_back(gpu);
    }
  }
  std::vector<NicPool> pools;
  pools.reserve(by_order.size());
  for (auto& [order, pool] : by_order) {
    pools.push_back(std::move(pool));
  }
  return pools;
}

class NicAssigner {
 public:
  explicit NicAssigner(const Machine& machine)
      : machine_(machine), users_(machine.parts.size()), nics_of_(machine.gpus.size()) {}

  std::vector<std::vector<PartId>> deal() && {
    for (const NicPool& pool : find_pools(machine_)) {
      std::vector<PartId> unused = pool.nics;
      std::erase_if(unused, [&](PartId nic) { return users_[nic] > 0; });
      if (unused.size() >= pool.gpus.size()) {
        divide(unused, pool.gpus);
      } else {
        share(pool);
      }
    }
    for (std::vector<PartId>& nics : nics_of_) {
      std::ranges::sort(nics, {}, [&](PartId nic) { return machine_.parts[nic].pci; });
    }
    return std::move(nics_of_);
  }

 private:
  /// Divides NICs among GPUs. Each model is divided on its own, so that no GPU gets only the slow
  /// ones, and in runs of addresses, so that the ports of a card stay together.
  void divide(const std::vector<PartId>& nics, const std::vector<std::size_t>& gpus) {
    std::map<PciType, std::vector<PartId>> models;
    for (const PartId nic : nics) {
      models[machine_.parts[nic].type].push_back(nic);
      ++users_[nic];
    }
    std::size_t turn = 0;
    for (const auto& [type, alike] : models) {
      std::vector<std::size_t> takers(alike.size());
      std::ranges::generate(takers, [&] { return gpus[turn++ % gpus.size()]; });
      std::ranges::sort(takers);
      for (std::size_t i = 0; i < alike.size(); ++i) {
        nics_of_[takers[i]].push_back(alike[i]);
      }
    }
  }

  /// Gives each of the pool's GPUs one NIC, the least used first. Neighbouring GPUs share.
  void share(const NicPool& pool) {
    std::vector<PartId> taken(pool.gpus.size());
    for (PartId& nic : taken) {
      nic = std::ranges::min(pool.nics, {}, [&](PartId each) { return users_[each]; });
      ++users_[nic];
    }
    std::ranges::sort(taken, {}, [&](PartId nic) { return machine_.parts[nic].pci; });
    for (std::size_t i = 0; i < taken.size(); ++i) {
      nics_of_[pool.gpus[i]].push_back(taken[i]);
    }
  }

  const Machine& machine_;
  std::vector<unsigned> users_;  ///< by part
  std::vector<std::vector<PartId>> nics_of_;
};

}  // namespace

std::vector<std::vector<PartId>> assign_nics(const Machine& machine) {
  return NicAssigner(machine).deal();
}

}  // namespace topo
}  // namespace railyard
