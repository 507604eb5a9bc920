#include "efa_pmd/settings.hpp"

#include "base/errors.hpp"
#include "base/interfaces.hpp"
#include "base/text.hpp"

namespace railyard::efa {
namespace {

Result<SocketAddress> address_of(const std::string& wanted) {
  std::vector<std::string> names;
  for (const Interface& interface : list_interfaces()) {
    if (interface.address.family() == AF_INET && interface.name == wanted) {
      return interface.address;
    }
    if (interface.address.family() == AF_INET) {
      names.push_back(interface.name);
    }
  }
  return fail(Errc::bad_config, "ipif cannot be {}; those that are up and have IPv4 are: {}",
              quote(wanted), join(names));
}

}  // namespace

Result<Settings> Settings::parse(const RailSpec& spec) {
  if (const Status known = spec.allow_only({"ipif", "nid", "max_handles"}); !known) {
    return known.error();
  }
  Settings settings;
  const auto handles = spec.number("max_handles", UINT_MAX, 1, UINT16_MAX);
  if (!handles) {
    return handles.error();
  }
  settings.max_handles = static_cast<unsigned>(*handles);
  if (const auto size = spec.settings.find("nid"); size != spec.settings.end()) {
    const std::string value = lower_case(size->second);
    if (value != "small" && value != "large") {
      return fail(Errc::bad_config, "nid on {} cannot be {}; use small or large",
                  spec.net.to_string(), quote(size->second));
    }
    settings.nid = value == "small" ? NidSize::small : NidSize::large;
  }
  if (const auto name = spec.settings.find("ipif"); name != spec.settings.end()) {
    const auto address = address_of(name->second);
    if (!address) {
      return address.error();
    }
    settings.host_address = *address;
  } else {
    settings.host_address = primary_address();
  }
  return settings;
}

}  // namespace railyard::efa
