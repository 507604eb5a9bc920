#include "doctor/judge.hpp"

#include <array>

namespace railyard::doctor {
namespace {

struct Check {
  std::string_view name;
  Findings (*run)(const Facts&);
};

constexpr auto checks = std::to_array<Check>({
    {"config", check_config},
    {"key", check_key},
    {"encryption", check_encryption},
    {"node", check_node},
    {"lcores", check_lcores},
    {"eal-memory", check_eal_memory},
    {"huge-pages", check_huge_pages},
    {"attach", check_attach},
    {"locked-memory", check_locked_memory},
    {"devices", check_devices},
    {"ports", check_ports},
    {"shared-subnet", check_shared_subnet},
    {"subnet-manager", check_subnet_manager},
    {"gids", check_gids},
    {"mtu", check_mtu},
    {"gpudirect", check_gpudirect},
});

}  // namespace

std::vector<Finding> judge(const Facts& facts) {
  std::vector<Finding> all;
  for (const Check& check : checks) {
    const Findings findings = check.run(facts);
    for (const Finding& finding : findings.all()) {
      all.emplace_back(finding).check = check.name;
    }
  }
  return all;
}

}  // namespace railyard::doctor
