#include "doctor/eal_arguments.hpp"

#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::doctor {

EalMemory eal_memory_for(std::span<const std::string> arguments, const EalNeeds& needs) {
  const EalPlan plan{EalArguments(arguments), needs};
  EalMemory memory{
      .huge_pages = plan.uses_huge_pages(),
      .needs_mount = plan.uses_huge_pages() && plan.arguments.find("--in-memory") == nullptr,
      .bytes = plan.heap_size};
  for (const EalArguments::Option& option : plan.arguments.options()) {
    const std::string value = option.value.value_or("");
    if (option.name == "--huge-dir") {
      memory.huge_dir = value;
    } else if (option.name == "--numa-mem") {
      for (const std::string_view megabytes : split(value, ',')) {
        memory.bytes += memory.bytes_by_numa_node.emplace_back(
            parse_number(megabytes, 0, UINT32_MAX).value_or(0) * mib);
      }
    }
  }
  return memory;
}

std::vector<std::string> harmless_eal_arguments(std::span<const std::string> arguments) {
  const EalPlan plan{EalArguments(arguments), {}};
  if (arguments.empty() || !plan.arguments.status()) {
    return {arguments.begin(), arguments.end()};  // They never reach EAL.
  }
  std::vector<std::string> words = {"--no-telemetry"};
  for (const EalArguments::Option& option : plan.arguments.options()) {
    using enum EalArguments::Topic;
    if (option.topic == lcores || (option.topic == size && !plan.uses_huge_pages()) ||
        (option.topic == other && option.name != "--vdev" && option.name != "--file-prefix")) {
      option.append_to(words);
    }
  }
  return words;
}

}  // namespace railyard::doctor
