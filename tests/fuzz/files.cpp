// What users store: keys, configuration and topology files.

#include <sys/mman.h>

#include <railyard/config.hpp>

#include "base/fd.hpp"
#include "discovery/cluster_key.hpp"
#include "fuzz/target.hpp"
#include "memory/key.hpp"
#include "rails/hardware.hpp"

namespace railyard::test::fuzz {
namespace {

class MemoryFile {
 public:
  explicit MemoryFile(Bytes content) {
    require(::write(file_.get(), content.data(), content.size()) == std::ssize(content));
  }
  [[nodiscard]] std::string path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  Fd file_{::memfd_create("input", MFD_CLOEXEC)};
};

void read_keys(Bytes input) {
  if (const auto key = Key::decode(input); accepted(key)) {
    require(std::ranges::equal(key->encoded(), input) && allows(Rights::read_write, key->rights()));
  }
  // No keys would mean no authentication.
  if (const auto secrets = parse_cluster_keys(as_text(input), "the file"); accepted(secrets)) {
    require(!secrets->empty());
  }
}

std::vector<Buffer> key_samples() {
  auto samples = buffers_of({"\xef\xbb\xbf# old\r\n0123456789abcdef # new\nfedcba9876543210\n"});
  samples.push_back(Encoder().put(KeyFields{.rights = Rights::read, .size = 100}).take());
  return samples;
}

void read_config(Bytes input) {
  Config read;
  if (!accepted(read.load(MemoryFile(input).path()))) {
    return;
  }
  Config again;
  const std::string yaml = read.to_yaml();
  must(again.load(MemoryFile(as_bytes(yaml)).path()));
  for (const Setting& setting : Config::settings()) {
    const bool is_left_out =
        yaml.find(fmt::format("# `{}` is set", setting.name)) != std::string::npos ||
        (setting.name == "workers" && read.is_set("eal"));
    require(is_left_out || again.get(setting.name) == read.get(setting.name));
  }
}

std::vector<Buffer> config_samples() {
  auto samples = buffers_of({Config().to_yaml(), "net: [shm, 'tcp0(lo)']\neal:\n - -l\n - 0-1\n",
                             "keepalive: &a 1.5s\npeer-timeout: *a # no\ngpu-nics: 0=a+b,1=c\n"});
  for (const Setting& setting : Config::settings()) {
    const std::string line = fmt::format("{}: \"{}\"\n", setting.name, setting.default_value);
    samples.push_back(Encoder().append(as_bytes(line)).take());
  }
  return samples;
}

void read_topology(Bytes input) {
  const auto loaded = Topology::load({.file = MemoryFile(input).path()});
  if (!accepted(loaded)) {
    return;
  }
  const topo::Machine& machine = loaded->machine();
  for (std::size_t gpu = 0; gpu < machine.gpus.size(); ++gpu) {
    for (const topo::PartId nic : loaded->nics_of(gpu)) {
      require(machine.parts.at(nic).kind == topo::Part::Kind::nic);
    }
  }
  std::ignore = loaded->locate("ib11");
}

std::vector<Buffer> topology_samples() {
  using namespace hardware;
  return buffers_of(
      {machine(package(numa_node(0, "0x0000000f,,0x1") +
                       host_bridge(pci_switch(gpu("10"), ib("11", 31.5), ethernet("12")))) +
                   package(group(numa_node(1) + host_bridge(gpu("20")) + interface("lo"))),
               numa_distances("0 1", "10 21 21 10"))});
}

}  // namespace

const Target keys{"keys", read_keys, key_samples};
const Target config{"config", read_config, config_samples};
const Target topology{"topology", read_topology, topology_samples};

}  // namespace railyard::test::fuzz
