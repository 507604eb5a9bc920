#include "lcore/eal_arguments.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <rte_version.h>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

using Topic = EalArguments::Topic;

/// An option that takes a `list` may be repeated.
enum class Takes : std::uint8_t { nothing, maybe_value, value, list };

struct KnownOption {
  std::string_view name;
  std::string_view alias;
  Takes takes;
  Topic topic = Topic::other;
  /// The first releases that know the two spellings. A later row overrides an earlier one.
  unsigned name_since = 0;
  unsigned alias_since = 0;
};

// These are Linux's, from DPDK 22.11 to 26.07.
constexpr auto known_options = std::to_array<KnownOption>({
    {"--lcores", "-l", Takes::value, Topic::lcores},
    {"--coremask", "-c", Takes::value, Topic::lcores, 2511},
    {"--main-lcore", "", Takes::value, Topic::lcores},
    {"--remap-lcore-ids", "-R", Takes::maybe_value, Topic::lcores, 2511, 2511},
    {"--service-corelist", "-S", Takes::value, Topic::lcores, 2511},
    {"--service-coremask", "-s", Takes::value, Topic::lcores, 2511},

    {"--memory-size", "-m", Takes::value, Topic::size, 2511},
    {"--huge-dir", "", Takes::value, Topic::prefers_huge_pages},
    {"--iova-mode", "", Takes::value, Topic::prefers_huge_pages},
    {"--legacy-mem", "", Takes::nothing, Topic::prefers_huge_pages},
    {"--numa-limit", "--socket-limit", Takes::value, Topic::prefers_huge_pages, 2507},
    {"--proc-type", "", Takes::value, Topic::prefers_huge_pages},
    {"--single-file-segments", "", Takes::nothing, Topic::prefers_huge_pages},
    {"--huge-unlink", "", Takes::maybe_value, Topic::needs_huge_pages},
    {"--huge-worker-stack", "", Takes::maybe_value, Topic::needs_huge_pages},
    {"--in-memory", "", Takes::nothing, Topic::needs_huge_pages},
    {"--match-allocations", "", Takes::nothing, Topic::needs_huge_pages},
    {"--numa-mem", "--socket-mem", Takes::value, Topic::needs_huge_pages, 2507},
    {"--pagesz-mem", "", Takes::list, Topic::needs_huge_pages, 2607},

    {"--allow", "-a", Takes::list, Topic::nics},
    {"--block", "-b", Takes::list, Topic::nics},
    {"--auto-probing", "", Takes::nothing, Topic::nics, 2607},

    {"--no-telemetry", "", Takes::nothing, Topic::telemetry},
    {"--telemetry", "", Takes::nothing, Topic::telemetry},

    {"--base-virtaddr", "", Takes::value},
    {"--create-uio-dev", "", Takes::nothing},
    {"--driver-path", "-d", Takes::list, Topic::other, 2511},
    {"--file-prefix", "", Takes::value},
    {"--force-max-simd-bitwidth", "", Takes::value},
    {"--help", "-h", Takes::nothing},
    {"--log-color", "", Takes::maybe_value, Topic::other, 2411},
    {"--log-level", "", Takes::list},
    {"--log-timestamp", "", Takes::maybe_value, Topic::other, 2411},
    {"--mbuf-pool-ops-name", "", Takes::value},
    {"--memory-channels", "-n", Takes::value, Topic::other, 2511},
    {"--memory-ranks", "-r", Takes::value, Topic::other, 2511},
    {"--no-auto-probing", "-A", Takes::nothing, Topic::other, 2607, 2607},
    {"--no-hpet", "", Takes::nothing},
    {"--no-huge", "", Takes::nothing},
    {"--no-pci", "", Takes::nothing},
    {"--no-shconf", "", Takes::nothing},
    {"--syslog", "", Takes::value},
    {"--syslog", "", Takes::maybe_value, Topic::other, 2411},
    {"--trace", "", Takes::list},
    {"--trace-bufsz", "", Takes::value},
    {"--trace-dir", "", Takes::value},
    {"--trace-mode", "", Takes::value},
    {"--vdev", "", Takes::list},
    {"--version", "-v", Takes::nothing, Topic::other, 2511},
    {"--vfio-intr", "", Takes::value},
    {"--vfio-vf-token", "", Takes::value},
    {"--vmware-tsc-map", "", Takes::nothing},
});

using Spelling = std::pair<std::string_view, const KnownOption*>;

/// `given` may be the start of just one spelling, as getopt allows.
Result<Spelling> look_up(std::string_view given, unsigned release) {
  std::map<std::string_view, const KnownOption*> spellings;
  for (const KnownOption& option : known_options) {
    if (release >= option.name_since) {
      spellings[option.name] = &option;
    }
    if (release >= option.alias_since && !option.alias.empty()) {
      spellings[option.alias] = &option;
    }
  }
  std::vector<std::string_view> all;
  std::vector<Spelling> begun;
  for (const Spelling spelling : spellings) {
    all.push_back(spelling.first);
    if (spelling.first.starts_with(given)) {
      begun.push_back(spelling);
    }
  }
  if (begun.size() == 1 || spellings.contains(given)) {
    return begun.front();
  }
  const std::string hint = given.starts_with("--") ? did_you_mean(given, all) : "";
  return fail(Errc::bad_config, "{} is not an EAL argument of DPDK {}.{:02}{}", quote(given),
              release / 100, release % 100,
              hint.empty() ? "; the program's own options go after '--'" : hint);
}

/// Reads a list such as `0,2-3`. It gives nothing if that is malformed, which EAL will report.
std::vector<unsigned> numbers_in(std::string_view list) {
  std::vector<unsigned> numbers;
  for (const std::string_view range : split(list, ',')) {
    const auto ends = split(range, '-');
    const auto first = parse_number(ends.front(), 0, CPU_SETSIZE - 1);
    const auto last = parse_number(ends.back(), 0, CPU_SETSIZE - 1);
    if (!first || !last) {
      return {};
    }
    for (auto number = std::min(*first, *last); number <= std::max(*first, *last); ++number) {
      numbers.push_back(static_cast<unsigned>(number));
    }
  }
  return numbers;
}

std::vector<unsigned> numbers_in_group(std::string_view group) {
  return numbers_in(group.starts_with('(') ? group.substr(1, group.size() - 2) : group);
}

/// Reads a list such as `0-1,(2,3),4@(5-6)`. Lcores in brackets or before an `@` share their CPUs.
std::vector<CpuSet> lcores_in_list(std::string_view list) {
  std::vector<CpuSet> lcores;
  while (!list.empty()) {
    std::size_t end = 0;
    for (bool inside = false; end < list.size() && (inside || list[end] != ','); ++end) {
      inside = list[end] == '(' || (inside && list[end] != ')');
    }
    const auto sides = split(list.substr(0, end), '@');
    const bool shared = sides.size() > 1 || sides.front().starts_with('(');
    for (const unsigned id : numbers_in_group(sides.front())) {
      lcores.push_back(shared ? CpuSet::of(numbers_in_group(sides.back())) : CpuSet::only(id));
    }
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return lcores;
}

std::vector<CpuSet> lcores_in_mask(std::string_view mask) {
  std::vector<CpuSet> lcores;
  for (unsigned cpu = 0; cpu / 4 < mask.size() && cpu < CPU_SETSIZE; ++cpu) {
    const auto digit = parse_number(fmt::format("0x{}", mask[mask.size() - 1 - cpu / 4]), 0, 15);
    if ((digit.value_or(0) >> (cpu % 4) & 1U) != 0) {
      lcores.push_back(CpuSet::only(cpu));
    }
  }
  return lcores;
}

}  // namespace

unsigned dpdk_release() { return RTE_VER_YEAR * 100 + RTE_VER_MONTH; }

void EalArguments::Option::append_to(std::vector<std::string>& words) const {
  words.emplace_back(spelling);
  if (value && value_is_optional) {
    words.back() += "=" + *value;
  } else if (value) {
    words.push_back(*value);
  }
}

EalArguments::EalArguments(std::span<const std::string> words, unsigned release) {
  while (!words.empty()) {
    const Status taken = take(words, release);
    status_ = status_ ? taken : status_;
  }
  status_ = status_ ? check_values() : status_;
}

Status EalArguments::take(std::span<const std::string>& words, unsigned release) {
  std::string_view word = words.front();
  words = words.subspan(1);
  if (!word.starts_with('-') || word == "-" || word == "--") {
    return fail(Errc::bad_config, "{} is not an EAL argument; move it after '--'", quote(word));
  }
  const std::string_view given = word.substr(0, word.starts_with("--") ? word.find('=') : 2);
  const auto found = look_up(given, release);
  if (!found) {
    return found.error();
  }
  const auto& [spelling, known] = *found;
  Option option{known->name, spelling, known->topic, {}, known->takes == Takes::maybe_value};
  word.remove_prefix(given.size());
  if (!word.empty() && known->takes == Takes::nothing) {
    return fail(Errc::bad_config, "{} takes no value; remove {}", spelling, quote(word));
  }
  if (!word.empty()) {
    option.value = word.substr(word.starts_with('=') ? 1 : 0);
  } else if (known->takes >= Takes::value) {
    if (words.empty() || words.front().starts_with('-')) {
      return fail(Errc::bad_config, "{} has no value; give one after it", spelling);
    }
    option.value = words.front();
    words = words.subspan(1);
  }
  if (option.name == "--help" || (option.name == "--log-level" && option.value == "help")) {
    return fail(Errc::bad_config, "EAL would print its help and exit; ask `dpdk-testpmd` for that");
  }
  if (known->takes != Takes::list) {
    std::erase_if(options_, [&](const Option& earlier) { return earlier.name == option.name; });
  }
  options_.push_back(std::move(option));
  return {};
}

/// EAL would misread these values, or refuse them in the name of an option that nobody gave.
Status EalArguments::check_values() const {
  if (const Option* const size = find(Topic::size);
      size != nullptr && !parse_number(size->value.value_or(""), 0, INT32_MAX)) {
    return fail(Errc::bad_config, "{} {} is not a size; give a plain number of MiB", size->spelling,
                quote(size->value.value_or("")));
  }
  if (const Option* const huge = find(Topic::needs_huge_pages);
      huge != nullptr && find("--no-huge") != nullptr) {
    return fail(Errc::bad_config, "{} needs huge pages, and --no-huge forbids them; remove one",
                huge->spelling);
  }
  return {};
}

const EalArguments::Option* EalArguments::find(std::string_view name) const {
  const auto found = std::ranges::find(options_, name, &Option::name);
  return found == options_.end() ? nullptr : &*found;
}

const EalArguments::Option* EalArguments::find(Topic topic) const {
  const auto found = std::ranges::find(options_, topic, &Option::topic);
  return found == options_.end() ? nullptr : &*found;
}

std::vector<CpuSet> EalArguments::lcores() const {
  std::vector<CpuSet> lcores;
  for (const Option& option : options_) {
    const std::string value = option.value.value_or("");
    if (option.name == "--lcores" || option.name == "--service-corelist") {
      std::ranges::copy(lcores_in_list(value), std::back_inserter(lcores));
    } else if (option.name.ends_with("coremask")) {
      std::ranges::copy(lcores_in_mask(value), std::back_inserter(lcores));
    }
  }
  return lcores;
}

}  // namespace railyard
