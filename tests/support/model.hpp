#pragma once

// The modelled host that `on-model` runs the tests on.

#include <cstdlib>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/immovable.hpp"
#include "support/expect.hpp"

namespace railyard::test {

/// What `tools/vnic` prints for these arguments.
inline std::string control(std::string_view arguments) {
  const std::string command = fmt::format(R"("$VNIC" --fabric "$FABRIC" --host 0 {})", arguments);
  FILE* const pipe = ::popen(command.c_str(), "r");
  std::string output;
  for (int byte = std::getc(pipe); byte != EOF; byte = std::getc(pipe)) {
    output += static_cast<char>(byte);
  }
  EXPECT_EQ(::pclose(pipe), 0) << command;
  return output;
}

/// One of the model's counters, since the fabric was made. A number names a vendor error.
inline std::uint64_t counter(const std::string& device, const std::string& name) {
  const auto counters = nlohmann::json::parse(control("--stats")).at(device);
  return std::isdigit(name.front()) == 0 ? counters.at(name).get<std::uint64_t>()
                                         : counters.at("errors").value(name, std::uint64_t{0});
}

/// Cuts a device until it is destroyed.
class Cut : Immovable {
 public:
  explicit Cut(std::string device) : device_(std::move(device)) { control("--cut " + device_); }
  ~Cut() { control("--restore " + device_); }

 private:
  std::string device_;
};

}  // namespace railyard::test
