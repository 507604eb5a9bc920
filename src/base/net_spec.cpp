#include "base/net_spec.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/units.hpp"

namespace railyard {
namespace {

constexpr std::size_t longest_spec = 16 * kib;

/// Names what has been pasted from LNet's configuration, and has no meaning here.
Status refuse_lnet_extras(std::string_view text) {
  if (const std::size_t equals = text.find("networks="); equals < text.find('(')) {
    return fail(Errc::bad_config, "this is LNet's module option; give only what follows networks=");
  }
  // An IPv6 address in square brackets has colons.
  for (std::size_t open = text.find('['); open != std::string_view::npos;
       open = text.find('[', open + 1)) {
    const std::size_t close = text.find_first_not_of("0123456789,-/* ", open + 1);
    if (open != 0 && text[open - 1] != '.' && close != std::string_view::npos &&
        text[close] == ']') {
      return fail(Errc::bad_config,
                  "{} lists LNet's CPU partitions, which Railyard does not have; remove it, and "
                  "choose the workers' CPUs with the EAL argument -l",
                  quote(text.substr(open, close + 1 - open)));
    }
  }
  if (text.find(".*") != std::string_view::npos || text.find(".[") != std::string_view::npos) {
    return fail(Errc::bad_config,
                "LNet's ip2nets patterns are not supported; name the devices, as in tcp0(eth0)");
  }
  return {};
}

Result<RailSpec> parse_device(Net net, std::string_view text) {
  const auto fields = split(text, ';');
  RailSpec rail{.net = net, .device = std::string(fields.front()), .settings = {}};
  if (text.empty() || rail.device.find('=') != std::string::npos) {
    return fail(Errc::bad_config, "{} names no device; write it like {}(DEVICE;key=value)",
                quote(text), net.to_string());
  }
  for (const std::string_view field : std::span(fields).subspan(1)) {
    const std::size_t equals = field.find('=');
    if (equals == std::string_view::npos ||
        !rail.settings
             .emplace(lower_case(trim(field.substr(0, equals))), trim(field.substr(equals + 1)))
             .second) {
      return fail(Errc::bad_config, "bad setting {} on {}; write each one once, as key=value",
                  quote(field), net.to_string());
    }
  }
  const auto priority = rail.number("priority", 0, 0, UINT16_MAX);
  const auto lanes = rail.number("lanes", 0, 1, max_lanes_per_pair);
  if (!priority || !lanes) {
    return (priority ? lanes : priority).error();
  }
  rail.priority = static_cast<unsigned>(*priority);
  rail.lanes = static_cast<unsigned>(*lanes);
  rail.settings.erase("priority");
  rail.settings.erase("lanes");
  return rail;
}

/// Appends the rails of one `net` or `net(devices)`.
Status parse_item(std::string_view item, std::vector<RailSpec>& rails) {
  const std::size_t open = item.find('(');
  const auto net = Net::parse(item.substr(0, open));
  if (!net) {
    return net.error();
  }
  if (open == std::string_view::npos) {
    rails.push_back({.net = *net, .device = {}, .settings = {}});
    return {};
  }
  const std::size_t close = item.find_first_of("()", open + 1);
  if (close == std::string_view::npos ||
      std::ranges::count(item, '(') != std::ranges::count(item, ')') || item[close] != ')') {
    return fail(Errc::bad_config, "unbalanced brackets in {}; write it like tcp0(eth0,eth1)",
                quote(item));
  }
  if (close != item.size() - 1) {
    return fail(Errc::bad_config, "{} follows {}; separate nets with commas, and add nothing else",
                quote(trim(item.substr(close + 1))), quote(item.substr(0, close + 1)));
  }
  for (const std::string_view device : split(item.substr(open + 1, item.size() - open - 2), ',')) {
    auto rail = parse_device(*net, device);
    if (!rail) {
      return rail.error();
    }
    rails.push_back(std::move(*rail));
  }
  return {};
}

}  // namespace

std::string RailSpec::to_string() const {
  std::string inside = device;
  for (const auto& [name, value] : settings) {
    inside += fmt::format(";{}={}", name, value);
  }
  inside += lanes == 0 ? "" : fmt::format(";lanes={}", lanes);
  inside += priority == 0 ? "" : fmt::format(";priority={}", priority);
  return inside.empty() ? net.to_string() : fmt::format("{}({})", net.to_string(), inside);
}

Status RailSpec::allow_only(std::initializer_list<std::string_view> known) const {
  for (const auto& [name, value] : settings) {
    if (std::ranges::find(known, name) == known.end()) {
      std::vector<std::string> names(known.begin(), known.end());
      names.insert(names.end(), {"lanes", "priority"});
      const std::vector<std::string_view> spellings(names.begin(), names.end());
      return fail(Errc::bad_config, "{} has no setting {}; it has {}{}", net.to_string(),
                  quote(name), join(names), did_you_mean(name, spellings));
    }
  }
  return {};
}

Result<std::uint64_t> RailSpec::number(std::string_view name, std::uint64_t if_absent,
                                       std::uint64_t least, std::uint64_t most) const {
  const auto found = settings.find(name);
  if (found == settings.end()) {
    return if_absent;
  }
  auto value = parse_number(found->second, least, most);
  if (!value) {
    return fail(Errc::bad_config, "{} on {}: {}", name, net.to_string(), value.error().detail());
  }
  return value;
}

Result<std::vector<RailSpec>> parse_net_spec(std::string_view text) {
  if (text.size() > longest_spec) {
    return fail(Errc::bad_config, "the list of nets is longer than {}", format_size(longest_spec));
  }
  if (const Status own = refuse_lnet_extras(text); !own) {
    return own.error();
  }
  std::vector<RailSpec> rails;
  std::size_t start = 0;
  bool in_brackets = false;
  for (std::size_t index = 0; index <= text.size(); ++index) {
    if (index == text.size() || (text[index] == ',' && !in_brackets)) {
      if (const Status parsed = parse_item(trim(text.substr(start, index - start)), rails);
          !parsed) {
        return parsed.error();
      }
      start = index + 1;
    } else if (text[index] == '(' || text[index] == ')') {
      in_brackets = text[index] == '(';
    }
  }
  for (auto rail = rails.begin(); rail != rails.end(); ++rail) {
    const auto same = [&](const RailSpec& other) {
      return other.net == rail->net && other.device == rail->device;
    };
    if (std::any_of(rails.begin(), rail, same)) {
      return fail(Errc::bad_config, "{}({}) is named twice; remove one", rail->net.to_string(),
                  printable(rail->device));
    }
  }
  return rails;
}

}  // namespace railyard
