// Settings.

#include "base/errors.hpp"
#include "c_api/boundary.hpp"

namespace railyard::c {
namespace {

std::span<char* const> words_of(int count, char* const* words) {
  if (count < 0) {
    refuse("the count of arguments is negative; pass argc");
  }
  const auto all = span_of(words, static_cast<std::size_t>(count));
  std::ranges::for_each(all, require<char>);
  return all;
}

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_describe_setting(size_t index, ry_setting* setting) {
  return guard([&]() -> Status {
    if (index >= Config::settings().size()) {
      return fail(Errc::out_of_range, "there are {} settings", Config::settings().size());
    }
    // The table is made of literals, so a NUL follows each text.
    const Setting& one = Config::settings()[index];
    if (setting != nullptr) {
      write_struct(setting, {0, one.name.begin(), one.placeholder.begin(),
                             one.default_value.begin(), one.help.begin()});
    }
    return {};
  });
}

ry_status ry_config_create(ry_config** config) {
  return guard_into(config, [] { return Config(); });
}

ry_status ry_config_from_arguments(int argc, char* const* argv, ry_config** config) {
  return guard_into(config,
                    [&] { return Config::from_arguments(argc, words_of(argc, argv).data()); });
}

void ry_config_destroy(ry_config* config) { delete pointer_to(config); }

ry_status ry_config_set(ry_config* config, const char* name, const char* value) {
  if (value == nullptr) {
    return guard([&] { object(config).unset(require(name)); });
  }
  return guard([&] { return object(config).set(require(name), value); });
}

ry_status ry_config_set_eal_arguments(ry_config* config, int count, char* const* arguments) {
  return guard([&] {
    const auto words = words_of(count, arguments);
    object(config).set_eal_arguments(std::vector<std::string>(words.begin(), words.end()));
  });
}

ry_status ry_config_load(ry_config* config, const char* yaml_file) {
  return guard([&] { return object(config).load(require(yaml_file)); });
}

ry_status ry_config_complete(ry_config* config) {
  return guard([&] { return object(config).complete(); });
}

bool ry_config_is_set(const ry_config* config, const char* name) {
  return guard_or(false, [&] { return object(config).is_set(require(name)); });
}

ry_status ry_config_get(const ry_config* config, const char* name, char** value) {
  return guard_into(value, [&] { return object(config).get(require(name)); });
}

ry_status ry_config_origin(const ry_config* config, const char* name, char** origin) {
  return guard_into(origin, [&] { return object(config).origin(require(name)); });
}

ry_status ry_config_to_yaml(const ry_config* config, char** yaml) {
  return guard_into(yaml, [&] { return object(config).to_yaml(); });
}

}  // extern "C"
