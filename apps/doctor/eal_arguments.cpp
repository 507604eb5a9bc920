#include "doctor/eal_arguments.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard::doctor {
namespace {

constexpr std::size_t railyard_default_memory = gib;
constexpr std::size_t eal_default_memory = 64 * mib;

struct EalOption {
  std::string_view name;
  bool takes_value;
  /// With --no-huge these stay, so that EAL can refuse those that contradict it.
  bool about_memory;
};

constexpr auto options_with_effects = std::to_array<EalOption>({
    {"-m", true, true},
    {"--socket-mem", true, true},
    {"--socket-limit", true, true},
    {"--numa-mem", true, true},
    {"--numa-limit", true, true},
    {"--huge-dir", true, true},
    {"--iova-mode", true, true},
    {"--huge-unlink", false, true},
    {"--huge-worker-stack", false, true},
    {"--in-memory", false, true},
    {"--legacy-mem", false, true},
    {"--match-allocations", false, true},
    {"--single-file-segments", false, true},
    {"-a", true, false},
    {"--allow", true, false},
    {"-b", true, false},
    {"--block", true, false},
    {"--vdev", true, false},
    {"--file-prefix", true, false},
    {"--proc-type", true, false},
    {"--telemetry", false, false},
});

/// `--name=value` and `-nvalue` in their two parts.
std::pair<std::string_view, std::string_view> name_and_value(std::string_view word) {
  const bool is_long = word.starts_with("--");
  const std::size_t end = std::min(is_long ? word.find('=') : 2, word.size());
  return {word.substr(0, end), word.substr(std::min(end + (is_long ? 1 : 0), word.size()))};
}

std::size_t from_megabytes(std::string_view text) {
  return parse_number(text, 0, UINT32_MAX).value_or(0) * mib;
}

void take_memory_option(std::string_view name, std::string_view value, EalMemory& memory) {
  if (name == "-m") {
    memory.bytes = from_megabytes(value);
  } else if (name == "--socket-mem" || name == "--numa-mem") {
    auto& shares = memory.bytes_by_numa_node;
    shares.clear();
    std::ranges::transform(split(value, ','), std::back_inserter(shares), from_megabytes);
    memory.bytes = std::accumulate(shares.begin(), shares.end(), std::size_t{0});
  } else if (name == "--huge-dir") {
    memory.huge_dir = value;
  } else if (name == "--in-memory") {
    memory.needs_mount = false;
  }
}

}  // namespace

EalArguments read_eal_arguments(std::span<const std::string> arguments) {
  if (arguments.empty()) {
    return {.memory = {.bytes = railyard_default_memory}, .harmless = {}};
  }
  const bool huge = std::ranges::count(arguments, "--no-huge") == 0;
  EalArguments read{
      .memory = {.huge_pages = huge, .needs_mount = huge, .bytes = huge ? 0 : eal_default_memory},
      .harmless = {}};
  if (huge) {
    // Address space only: pages are touched as they are used.
    read.harmless = {"--no-huge", "-m", "4096"};
  }
  for (const std::string_view flag : {"--no-pci", "--no-shconf", "--no-telemetry"}) {
    if (std::ranges::count(arguments, flag) == 0) {
      read.harmless.emplace_back(flag);
    }
  }
  while (!arguments.empty()) {
    const auto [name, attached] = name_and_value(arguments.front());
    const auto* const option = std::ranges::find(options_with_effects, name, &EalOption::name);
    const bool has_effects = option != options_with_effects.end();
    const bool value_follows =
        has_effects && option->takes_value && attached.empty() && arguments.size() > 1;
    const auto words = arguments.first(value_follows ? 2 : 1);
    take_memory_option(name, value_follows ? words.back() : attached, read.memory);
    if (!has_effects || (option->about_memory && !huge)) {
      read.harmless.insert(read.harmless.end(), words.begin(), words.end());
    }
    arguments = arguments.subspan(words.size());
  }
  return read;
}

}  // namespace railyard::doctor
