// The public interface for accelerators, by way of one that needs no CUDA.

#include <sys/mman.h>

#include <cstring>

#include "base/mapping.hpp"
#include "node/rig.hpp"

namespace railyard::test {
namespace {

/// Its memory is one file, mapped twice: where the program sees it, and faults; and for its copies.
class Toy final : public DeviceProvider {
 public:
  explicit Toy(Capabilities can = {.recognises = true, .locates = true, .copies = true})
      : can_(can) {
    ::mprotect(seen_.bytes().data(), size, PROT_NONE);
  }

  [[nodiscard]] MutableBytes memory() const { return seen_.bytes(); }

  [[nodiscard]] std::string name() const override { return "toy"; }
  [[nodiscard]] Capabilities capabilities() const override { return can_; }
  Result<std::optional<DeviceAllocation>> recognise(const std::byte* address) override {
    return owns(address) ? std::optional(DeviceAllocation{.extent = memory(), .id = 1})
                         : std::nullopt;
  }
  Result<std::string> pci_address(unsigned /*device*/) override { return "0000:AB:00.0"; }
  Result<std::unique_ptr<DeviceQueue>> open_queue(unsigned /*device*/) override {
    return std::make_unique<Queue>(*this);
  }

 private:
  static constexpr std::size_t size = 2 * mib;

  struct Queue final : DeviceQueue {
    explicit Queue(const Toy& owner) : toy(owner) {}
    Status start(std::span<const DeviceCopy> batch) override {
      for (const DeviceCopy& copy : batch) {
        std::memcpy(toy.reach(copy.to), toy.reach(copy.from), copy.size);
      }
      return {};
    }
    Status take_oldest() override { return {}; }
    void wait() override {}

    const Toy& toy;
  };

  [[nodiscard]] bool owns(const std::byte* address) const {
    return address >= memory().data() && address < memory().data() + size;
  }
  template <class Byte>
  Byte* reach(Byte* address) const {
    return owns(address) ? real_.bytes().data() + (address - memory().data()) : address;
  }

  Capabilities can_;
  Fd file_ = must(create_shared_memory("toy", size));
  Mapping seen_ = must(Mapping::of(file_, size));
  Mapping real_ = must(Mapping::of(file_, size));
};

TEST(Provider, IsRefusedWithTheCapabilityThatItLacks) {
  const auto with = [](DeviceProvider::Capabilities can) {
    return register_device_provider(std::make_unique<Toy>(can));
  };
  EXPECT_THAT(with({.locates = true, .copies = true}),
              FailsWith(Errc::invalid_argument, "`recognises`"));
  EXPECT_THAT(with({.recognises = true, .copies = true}),
              FailsWith(Errc::invalid_argument, "`locates`"));
  EXPECT_THAT(with({.recognises = true, .locates = true}),
              FailsWith(Errc::invalid_argument, "`copies`"));
  EXPECT_THAT(with({.recognises = true, .locates = true, .copies = true, .dma_buf = true}),
              FailsWith(Errc::invalid_argument, "`flushes`"));
  EXPECT_THAT(register_device_provider(nullptr), FailsWith(Errc::invalid_argument));
  EXPECT_THAT(unregister_device_provider("toy", {}), FailsWith(Errc::no_device));
}

TEST(Provider, MovesItsMemoryAndIsUnregisteredOnlyOnceThatIsOutOfUse) {
  auto toy = std::make_unique<Toy>();
  const MutableBytes memory = toy->memory();
  must(register_device_provider(std::move(toy)));
  EXPECT_THAT(register_device_provider(std::make_unique<Toy>()), FailsWith(Errc::in_use));
  const Data contents = pattern(mib, 1);
  must(copy_memory(memory, contents));

  End end(Overrides{{"net", "tcp0(lo)"}});
  const Session session = must(end.worker.connect(end.node.address()));
  Region region = must(end.node.register_memory(memory));
  const Key key = region.key();
  must(session.put_and_wait({&region, 0, &key, mib, mib}, after(patience)));
  must(session.send_and_wait(inbox, memory.last(mib), after(patience)));
  EXPECT_TRUE(end.received == std::vector<Data>(1, contents));
  const NodeStatus::Gpu gpu = must(end.node.status()).gpus.at(0);
  EXPECT_EQ(gpu.name + " " + gpu.pci + " " + gpu.rails.at(0).mapping, "toy:0 0000:ab:00.0 staged");
  EXPECT_EQ(gpu.staged_bytes, 3 * mib);

  std::atomic<bool> gone = false;
  must(unregister_device_provider("toy", [&] { gone = true; }));
  must(session.get_and_wait({&region, 0, &key, mib, mib}, after(patience)));
  EXPECT_FALSE(gone);
  region = {};
  poll_until({&end}, [&] { return gone.load(); });
}

class Preconditions : public Pair {};
INSTANTIATE_TEST_SUITE_P(On, Preconditions, testing::Values(all_nets().front()), name_of);

TEST_P(Preconditions, ThatFailThrowOrCancelEndTheirOwnOperationAlone) {
  start_and_connect();
  std::array<Ending, 4> endings;
  OperationId own = OperationId::none;
  const auto send = [&](Ending& ending, Precondition precondition) {
    return must(session.send(inbox, as_bytes("text"),
                             {ending.callback(), no_deadline, std::move(precondition)}));
  };
  send(endings[0], [] { return Status(Errc::no_device); });
  send(endings[1], []() -> Status { throw std::runtime_error("thrown"); });
  own = send(endings[2], [&] {
    session.cancel(own);
    return Status();
  });
  send(endings[3],
       [left = 3]() mutable { return left-- == 0 ? Status() : Status(Errc::try_again); });
  EXPECT_THAT(wait(endings[3]), Succeeds());
  EXPECT_THAT(wait(endings[0]), FailsWith(Errc::no_device, "not delivered"));
  EXPECT_THAT(wait(endings[1]), FailsWith(Errc::cancelled, "threw"));
  EXPECT_THAT(wait(endings[2]), FailsWith(Errc::cancelled));
  EXPECT_EQ(server->received.size(), 1);
  EXPECT_THAT(session.send(inbox, {}, {.precondition = [] { return Status(); }}),
              FailsWith(Errc::invalid_argument, "on_done"));
}

}  // namespace
}  // namespace railyard::test
