#include "lcore/eal_plan.hpp"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

// On ordinary pages the heap cannot grow, and its pages are touched only as they are used. It holds
// the packets of DPDK ports, at up to the largest MTU, and whatever the application puts there.
constexpr std::size_t heap_without_ports = gib;
constexpr std::size_t heap_per_port_and_worker = 64 * mib;

/// Finds what calls for a NIC to be probed. Nothing does unless there are EAL arguments.
std::string nic_wanted_by(const EalArguments& arguments, std::span<const std::string> ports) {
  for (const EalArguments::Option& option : arguments.options()) {
    // A virtual device, such as a bond, may name PCI functions.
    if (option.topic == EalArguments::Topic::nics ||
        (option.name == "--vdev" &&
         ::fnmatch("*:??.[0-7]*", option.value.value_or("").c_str(), 0) == 0)) {
      return std::string(option.spelling);
    }
  }
  for (const std::string& port : ports) {
    const bool is_virtual =
        port.empty() ? arguments.find("--vdev") != nullptr : port.starts_with("net_");
    if (!is_virtual && !arguments.options().empty()) {
      return "the DPDK port in --net";
    }
  }
  return {};
}

}  // namespace

EalPlan::EalPlan(EalArguments given, const EalNeeds& needs)
    : arguments(std::move(given)),
      file_prefix(needs.file_prefix),
      huge_pages_for(nic_wanted_by(arguments, needs.ports)) {
  probes_nics = !huge_pages_for.empty();
  for (const EalArguments::Option& option : arguments.options()) {
    if (option.topic == EalArguments::Topic::prefers_huge_pages ||
        option.topic == EalArguments::Topic::needs_huge_pages) {
      huge_pages_for = option.spelling;
    } else if (option.topic == EalArguments::Topic::size) {
      heap_size = parse_number(option.value.value_or(""), 0, INT32_MAX).value_or(0) * mib;
    } else if (option.name == "--file-prefix") {
      file_prefix = option.value.value_or("");
    }
  }
  if (arguments.find("--no-huge") != nullptr) {
    huge_pages_for.clear();
  }
  if (heap_size == 0 && !uses_huge_pages()) {
    const std::size_t workers = std::max<std::size_t>(arguments.lcores().size(), needs.workers);
    heap_size = heap_without_ports + needs.ports.size() * workers * heap_per_port_and_worker;
  }
}

Status EalPlan::check(const CpuSet& permitted) const {
  if (!arguments.status()) {
    return arguments.status();
  }
  for (const CpuSet& cpus : arguments.lcores()) {
    if (!cpus.empty() && cpus.without(permitted) == cpus) {
      return fail(Errc::bad_config, "this process cannot run on CPU {}; choose lcores among {}",
                  cpus.to_string(), permitted.to_string());
    }
  }
  if (file_prefix.empty() || file_prefix.find_first_of("/%") != std::string::npos) {
    return fail(Errc::bad_config, "--file-prefix {} is not a name; give one with no '/' or '%'",
                quote(file_prefix));
  }
  // EAL fills in a table entry for each page, used or not.
  const auto memory = static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES) * ::getpagesize());
  if (!uses_huge_pages() && arguments.find(EalArguments::Topic::size) != nullptr &&
      heap_size > std::max(memory, heap_without_ports)) {
    return fail(Errc::bad_config, "-m asks for {}, and the machine has {}; give fewer MiB",
                format_size(heap_size), format_size(memory));
  }
  return {};
}

std::vector<std::string> EalPlan::command_line() const {
  std::vector<std::string> words;
  const auto unless_given = [&](std::string_view name, std::optional<std::string> value = {}) {
    if (arguments.find(name) == nullptr) {
      EalArguments::Option{.name = name, .spelling = name, .value = std::move(value)}.append_to(
          words);
    }
  };
  // With huge pages, the shared configuration is the lock that keeps others out of their files.
  if (!uses_huge_pages()) {
    unless_given("--no-huge");
    unless_given("--no-shconf");
    if (arguments.find(EalArguments::Topic::size) == nullptr) {
      words.insert(words.end(), {"-m", std::to_string(heap_size / mib)});
    }
  }
  if (!probes_nics) {
    unless_given("--no-pci");
  }
  if (!arguments.chooses_lcores()) {
    unless_given("--lcores", fmt::format("0@({})", CpuSet::of_process().to_string()));
  }
  unless_given("--file-prefix", file_prefix);
  for (const EalArguments::Option& option : arguments.options()) {
    option.append_to(words);
  }
  return words;
}

}  // namespace railyard
