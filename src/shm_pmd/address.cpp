#include "shm_pmd/address.hpp"

#include <sys/stat.h>

#include <fmt/core.h>

#include "base/input_file.hpp"
#include "base/random.hpp"

namespace railyard::shm {
namespace {

std::string this_place() {
  std::string boot;
  InputFile("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  if (boot.empty() || ::stat("/proc/thread-self/ns/net", &network) != 0) {
    return {};
  }
  return fmt::format("{}/{}/{}", boot, network.st_dev, network.st_ino);
}

}  // namespace

Address Address::generate() { return {random_value<std::uint64_t>(), this_place()}; }

std::optional<Address> Address::decode(Bytes metadata) {
  Decoder decoder(metadata);
  Address address{decoder.get<std::uint64_t>(), decoder.get_text()};
  return decoder.ok() ? std::optional(std::move(address)) : std::nullopt;
}

Buffer Address::encode() const { return Encoder().put(id).put_text(place).take(); }

std::string Address::socket_name() const { return fmt::format("railyard-shm-{:016x}", id); }

}  // namespace railyard::shm
