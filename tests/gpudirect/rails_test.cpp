// Which of 32 modelled EFAs the traffic of 8 GPUs takes.

#include <regex>
#include <set>

#include <fmt/format.h>

#include "base/file.hpp"
#include "gpudirect/application.hpp"
#include "rails/hardware.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

using Devices = std::set<std::string>;

/// Each GPU shares a switch with four NICs, and a socket with three other GPUs.
std::string made_up_machine() {
  using namespace hardware;
  std::string sockets;
  for (int socket = 0; socket < 2; ++socket) {
    std::string bridges;
    for (int index = 4 * socket; index < 4 * socket + 4; ++index) {
      const auto efa = [index](int place) {
        return pci(fmt::format("{}{}", index + 1, place), "0200 [1d0f:efa1]",
                   rdma_device("rdmap0s0"));
      };
      bridges += host_bridge(
          pci_switch(efa(0), efa(1), efa(2), efa(3), gpu(fmt::format("{}4", index + 1))));
    }
    sockets += package(numa_node(socket) + bridges);
  }
  return machine(sockets);
}

/// The EFAs get the model's names, in the file's order.
std::string renamed(std::string xml) {
  const std::regex name(R"("rdmap\d+s0")");
  for (int index = 0; index < 32; ++index) {
    xml = std::regex_replace(xml, name, fmt::format(R"("efa_{}")", index),
                             std::regex_constants::format_first_only);
  }
  return xml;
}

class GpuRails : public testing::Test {
 protected:
  void SetUp() override {
    const char* const real = std::getenv("REAL_TOPOLOGY");
    if (real != nullptr && !std::filesystem::exists(real)) {
      GTEST_SKIP() << "there is no " << real;
    }
    const std::string file = scratch_.file_with(
        renamed(real != nullptr ? must(read_small_file(real, mib)) : made_up_machine()));
    topology_.emplace(must(Topology::load({.file = file})));
    std::vector<std::string> addresses;
    for (const topo::PartId gpu : topology_->machine().gpus) {
      addresses.push_back(topology_->machine().parts[gpu].pci->to_string());
    }
    // CUDA numbers them in an order of its own.
    std::ranges::reverse(addresses);
    stand_in()->set("pci", fmt::format("{}", fmt::join(addresses, ",")).c_str());
    const Overrides settings{{"net", "efa0"},          {"topology-file", file},
                             {"gpu-memory", "direct"}, {"credit-pool", "16"},
                             {"send-credits", "32"},   {"max-operations", "256"}};
    server.emplace(settings);
    client.emplace(settings);
    session = must(client->worker.connect(server->node.address()));
    must(session.flush_and_wait(after(patience)));
  }

  [[nodiscard]] Devices own_of(int gpu) const {
    Devices devices;
    for (const topo::PartId nic : topology_->nics_of(7 - static_cast<std::size_t>(gpu))) {
      devices.insert(topology_->machine().parts[nic].rdma_devices.at(0));
    }
    return devices;
  }

  static Devices mapped_by(const End& end, int gpu) {
    const NodeStatus status = must(end.node.status());
    const auto found =
        std::ranges::find(status.gpus, fmt::format("cuda:{}", gpu), &NodeStatus::Gpu::name);
    Devices devices;
    for (const NodeStatus::Gpu::Rail& rail : found->rails) {
      devices.insert(std::ranges::find(status.rails, rail.nid, &NodeStatus::Rail::nid)->device);
    }
    return devices;
  }

  /// Puts and gets from a GPU of `from` to one of `to`, and says which NICs of `from` carried them.
  Devices transfer(End& from, int near_gpu, End& to, int far_gpu) {
    const Data contents = pattern(4 * mib, ++seed_);
    const Allocation near(Kind::plain, contents, near_gpu);
    const Allocation far(Kind::plain, contents.size(), far_gpu);
    const Region local = must(from.node.register_memory(near.bytes()));
    const Region remote = must(to.node.register_memory(far.bytes()));
    const Key key = remote.key();
    const Session& way = &from == &*client ? session : server->latest;
    const auto before = must(from.node.status()).rails;
    must(way.put_and_wait({&local, 0, &key, 0, contents.size()}, after(patience)));
    EXPECT_TRUE(far.read() == contents);
    near.write(Data(contents.size()));
    must(way.get_and_wait({&local, 0, &key, 0, contents.size()}, after(patience)));
    EXPECT_TRUE(near.read() == contents);
    Devices used;
    const auto rails = must(from.node.status()).rails;
    for (std::size_t index = 0; index < rails.size(); ++index) {
      if (rails[index].tx_bytes + rails[index].rx_bytes >=
          before[index].tx_bytes + before[index].rx_bytes + 128 * kib) {
        used.insert(rails[index].device);
      }
    }
    return used;
  }

  std::optional<End> server;
  std::optional<End> client;
  Session session;

 private:
  Scratch scratch_;
  std::optional<Topology> topology_;
  std::uint64_t seed_ = 0;
};

TEST_F(GpuRails, EachGpuKeepsToItsOwnFourAtBothEndsUntilTheyFail) {
  for (int gpu = 0; gpu < 8; ++gpu) {
    const int far = (gpu + 3) % 8;
    End& from = gpu % 2 == 0 ? *client : *server;
    End& to = gpu % 2 == 0 ? *server : *client;
    ASSERT_EQ(own_of(gpu).size(), 4);
    Devices used;
    poll_until({}, [&] {
      used.merge(transfer(from, gpu, to, far));
      return used.size() >= 4;
    });
    EXPECT_EQ(used, own_of(gpu));
    EXPECT_EQ(mapped_by(from, gpu), own_of(gpu));
    EXPECT_EQ(mapped_by(to, far), own_of(far));
  }

  const Devices own = own_of(0);
  for (const std::string& device : own) {
    const Devices used = transfer(*client, 0, *server, 3);
    EXPECT_TRUE(std::ranges::includes(own, used)) << "before the loss of " << device;
    must(client->node.change_rails({.kind = RailChange::Kind::fail, .rails = device}));
  }
  Devices same_socket;
  for (const int neighbour : {1, 2, 3}) {
    same_socket.merge(own_of(neighbour));
  }
  const Devices stand_ins = transfer(*client, 0, *server, 3);
  EXPECT_FALSE(stand_ins.empty());
  EXPECT_THAT(stand_ins, testing::IsSubsetOf(same_socket));
  EXPECT_EQ(mapped_by(*server, 3), own_of(3));

  must(client->node.change_rails({.kind = RailChange::Kind::clear, .rails = "all"}));
  poll_until({}, [&] { return transfer(*client, 0, *server, 3) == own; });
}

}  // namespace
}  // namespace railyard::test
