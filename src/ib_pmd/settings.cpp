#include "ib_pmd/settings.hpp"

#include <array>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace railyard::ib {
namespace {

/// Leaves `into` alone if the setting is absent.
template <class Number, class Field>
Status read(const RailSpec& spec, std::string_view name, Number least, Number most, Field& into) {
  if (spec.settings.contains(name)) {
    const auto value = spec.number(name, 0, least, most);
    if (!value) {
      return value.error();
    }
    into = static_cast<Number>(*value);
  }
  return {};
}

Status read_mtu(const RailSpec& spec, ibv_mtu& into) {
  const auto bytes = spec.number("mtu", 4096, 256, 4096);
  if (!bytes) {
    return bytes.error();
  }
  for (const ibv_mtu mtu : {IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024, IBV_MTU_2048, IBV_MTU_4096}) {
    if (*bytes == 256U << (mtu - IBV_MTU_256)) {
      into = mtu;
      return {};
    }
  }
  return fail(Errc::bad_config, "mtu on {} cannot be {}; use 256, 512, 1024, 2048 or 4096",
              spec.net.to_string(), *bytes);
}

/// `names` are those of the two values of `Choice`, in order.
template <class Choice>
Status read_choice(const RailSpec& spec, std::string_view name,
                   std::array<std::string_view, 2> names, std::optional<Choice>& into) {
  const auto found = spec.settings.find(name);
  const std::string value = found != spec.settings.end() ? lower_case(found->second) : "auto";
  if (value == names[0] || value == names[1]) {
    into = static_cast<Choice>(value == names[1]);
  } else if (value != "auto") {
    return fail(Errc::bad_config, "{} on {} cannot be {}; use {}, {} or auto", name,
                spec.net.to_string(), quote(found->second), names[0], names[1]);
  }
  return {};
}

}  // namespace

Result<Settings> Settings::parse(const RailSpec& spec) {
  Settings settings;
  for (const Status& step : {
           spec.allow_only({"timeout", "retry_count", "rnr_timer", "tclass", "sl", "mtu",
                            "gid_index", "pkey", "max_lanes", "qp", "path"}),
           // A timeout of 0 would wait for ever.
           read<std::uint8_t>(spec, "timeout", 1, 31, settings.timeout),
           read<std::uint8_t>(spec, "retry_count", 0, 7, settings.retry_count),
           read<std::uint8_t>(spec, "rnr_timer", 0, 31, settings.rnr_timer),
           read<std::uint8_t>(spec, "tclass", 0, 255, settings.tclass),
           read<std::uint8_t>(spec, "sl", 0, 15, settings.sl),
           read<std::uint8_t>(spec, "gid_index", 0, 255, settings.gid_index),
           read<std::uint16_t>(spec, "pkey", 1, 0xffff, settings.pkey),
           read<unsigned>(spec, "max_lanes", 1, 1U << 17U, settings.max_lanes),
           read_mtu(spec, settings.mtu),
           read_choice(spec, "qp", {"rc", "xrc"}, settings.transport),
           read_choice(spec, "path", {"verbs", "direct"}, settings.path),
       }) {
    if (!step) {
      return step.error();
    }
  }
  return settings;
}

Status Settings::check_against(const ibv_port_attr& port) const {
  const bool roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (roce && pkey) {
    return Error(Errc::bad_config, "RoCE has no partitions; remove pkey, or name a VLAN interface");
  }
  if (roce && sl > 7) {
    return Error(Errc::bad_config, "on RoCE sl is an Ethernet priority; use 0 to 7");
  }
  if (!roce && gid_index) {
    return Error(Errc::bad_config,
                 "on InfiniBand the IPoIB interface decides the GID; remove gid_index");
  }
  if (gid_index >= port.gid_tbl_len) {
    return fail(Errc::bad_config, "the GID table has {} entries; use a lower gid_index",
                port.gid_tbl_len);
  }
  return {};
}

}  // namespace railyard::ib
