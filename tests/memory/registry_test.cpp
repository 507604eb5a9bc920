// How a range comes to be registered with several NICs.

#include "memory/registry.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <functional>

#include "base/errors.hpp"
#include "base/units.hpp"
#include "support/expect.hpp"

namespace railyard::test {
namespace {

using namespace std::chrono_literals;

/// A registration's handle is its address.
class FakeNic final : public pmd::Registrar {
 public:
  [[nodiscard]] std::size_t max_size(std::size_t /*page_size*/) const override { return longest; }
  Result<std::unique_ptr<pmd::Registration>> register_memory(MutableBytes memory,
                                                             Rights /*rights*/) override {
    EXPECT_LE(memory.size(), longest);
    if (const Status allowed = on_register(); !allowed) {
      return allowed.error();
    }
    return std::make_unique<Held>(*this, memory);
  }
  Result<std::unique_ptr<pmd::Registration>> register_dma_buf(MutableBytes /*memory*/,
                                                              Rights /*rights*/,
                                                              const DmaBuf& /*exported*/) override {
    return Error(Errc::mapping_failed);
  }

  std::size_t longest = SIZE_MAX;
  std::function<Status()> on_register = [] { return Status(); };
  std::function<void()> on_deregister = [] {};
  std::atomic<std::size_t> bytes_held = 0;

 private:
  class Held final : public pmd::Registration {
   public:
    Held(FakeNic& nic, MutableBytes memory) : nic_(nic), memory_(memory) {
      nic.bytes_held += memory.size();
    }
    ~Held() override {
      nic_.on_deregister();
      nic_.bytes_held -= memory_.size();
    }
    [[nodiscard]] pmd::MemoryHandle handle() const override {
      return {.local = reinterpret_cast<std::uintptr_t>(memory_.data())};
    }

   private:
    FakeNic& nic_;
    MutableBytes memory_;
  };
};

/// Holds each thread until all have come.
class Meeting {
 public:
  explicit Meeting(std::size_t count) : missing_(count) {}

  void attend() {
    std::unique_lock lock(mutex_);
    --missing_;
    changed_.notify_all();
    missed_ = !changed_.wait_for(lock, 60s, [this] { return missing_ == 0 || missed_; }) || missed_;
  }
  [[nodiscard]] bool took_place() const { return missing_ == 0 && !missed_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t missing_;
  bool missed_ = false;
};

/// Puts this thread under a locked-memory limit, even as root.
class LockLimit : Immovable {
 public:
  explicit LockLimit(std::size_t bytes) {
    EXPECT_EQ(::getrlimit(RLIMIT_MEMLOCK, &limit_), 0);
    EXPECT_EQ(::syscall(SYS_capget, &header_, capabilities_.data()), 0);
    const rlimit lower{bytes, limit_.rlim_max};
    auto fewer = capabilities_;
    fewer[0].effective &= ~(1U << unsigned{CAP_IPC_LOCK});
    EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &lower), 0);
    EXPECT_EQ(::syscall(SYS_capset, &header_, fewer.data()), 0);
  }
  ~LockLimit() {
    ::syscall(SYS_capset, &header_, capabilities_.data());
    ::setrlimit(RLIMIT_MEMLOCK, &limit_);
  }

 private:
  rlimit limit_{};
  __user_cap_header_struct header_{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> capabilities_{};
};

class Registering : public testing::Test {
 protected:
  FakeNic& add_nic(unsigned distance = 10) {
    const auto& nic = nics.emplace_back(std::make_shared<FakeNic>());
    const auto rail = static_cast<unsigned>(nics.size() - 1);
    must(registry->add_rail(rail, {nic, {.numa_distances = std::vector(1024, distance)}}));
    return *nic;
  }
  Result<std::shared_ptr<Registrations>> register_bytes(std::size_t size) {
    memory.resize(size);
    return registry->register_range({memory, Rights::read_write});
  }
  static std::function<Status()> refusal(Errc code) {
    return [code] { return Error(code, "refused"); };
  }

  Buffer memory;
  std::vector<std::shared_ptr<FakeNic>> nics;
  std::shared_ptr<Registry> registry = std::make_shared<Registry>();
};

TEST_F(Registering, AllNicsRegisterAtOnceAndDeregisterAtOnce) {
  constexpr std::size_t count = 32;
  Meeting registering(count);
  Meeting deregistering(count);
  for (std::size_t index = 0; index < count; ++index) {
    FakeNic& nic = add_nic();
    nic.on_register = [&] {
      registering.attend();
      return Status();
    };
    nic.on_deregister = [&] { deregistering.attend(); };
  }
  must(register_bytes(kib))->release_all();
  EXPECT_TRUE(registering.took_place());
  EXPECT_TRUE(deregistering.took_place());
}

TEST_F(Registering, TheNearestNicsGetWhatCanBeLocked) {
  constexpr unsigned count = 32;
  constexpr int affordable = 4;
  const LockLimit limit(16 * kib * affordable);
  std::atomic<int> left = affordable;
  const auto is_near = [](unsigned rail) { return rail % 8 == 7; };
  Meeting near_ones(affordable);
  for (unsigned rail = 0; rail < count; ++rail) {
    add_nic(is_near(rail) ? 10 : 20).on_register = [&, rail] {
      if (is_near(rail)) {
        near_ones.attend();
        std::this_thread::sleep_for(20ms);  // The others must not overtake slow ones.
      }
      return left-- > 0 ? Status() : Error(Errc::no_memory);
    };
  }
  const auto range = must(register_bytes(16 * kib));
  for (unsigned rail = 0; rail < count; ++rail) {
    EXPECT_EQ(range->is_registered_with(rail), is_near(rail)) << rail;
  }
}

TEST_F(Registering, OneNicsRefusalLeavesItsRailToFrames) {
  add_nic().on_register = refusal(Errc::no_memory);
  add_nic();
  const auto range = must(register_bytes(kib));
  EXPECT_FALSE(range->is_registered_with(0));
  EXPECT_THAT(range->demand(0), Succeeds());
  EXPECT_TRUE(range->is_registered_with(1));
}

TEST_F(Registering, ARangeThatEveryNicRefusesFails) {
  add_nic().on_register = refusal(Errc::no_device);
  add_nic().on_register = refusal(Errc::no_memory);
  EXPECT_THAT(register_bytes(kib), FailsWith(Errc::no_memory, "refused"));
}

TEST_F(Registering, ANicThatHasGoneFailsNothingAndGetsTheRangeWhenItIsBack) {
  add_nic().on_register = refusal(Errc::no_device);
  const auto range = must(register_bytes(kib));
  registry->remove_rail(0);
  EXPECT_EQ(add_nic().bytes_held, kib);
  EXPECT_TRUE(range->is_registered_with(1));
}

TEST_F(Registering, ARailThatIsRemovedMeanwhileKeepsNothing) {
  FakeNic& nic = add_nic();
  nic.on_register = [this] {
    registry->remove_rail(0);
    return Status();
  };
  const auto range = must(register_bytes(kib));
  EXPECT_EQ(nic.bytes_held, 0U);
}

TEST_F(Registering, EachNicSplitsALongRangeAtItsOwnLimit) {
  add_nic().longest = 5 * kib;
  add_nic().longest = 9 * kib;
  const auto range = must(register_bytes(9 * kib));
  const auto expect_piece = [&](unsigned rail, std::size_t offset, std::size_t start) {
    const auto piece = range->piece_at(rail, &memory[offset]);
    EXPECT_EQ(piece.handle.local, reinterpret_cast<std::uintptr_t>(&memory[start])) << offset;
    return piece.reach;
  };
  EXPECT_EQ(expect_piece(0, 0, 0), 4 * kib);
  EXPECT_EQ(expect_piece(0, 4 * kib - 1, 0), 1U);
  EXPECT_EQ(expect_piece(0, 4 * kib, 4 * kib), 4 * kib);
  EXPECT_GE(expect_piece(0, 9 * kib - 1, 8 * kib), 1U);
  EXPECT_GE(expect_piece(1, 1, 0), 9 * kib - 1);
  EXPECT_EQ(nics[0]->bytes_held, 9 * kib);
}

TEST_F(Registering, ANicThatRefusesOnePieceKeepsNone) {
  FakeNic& full = add_nic();
  full.longest = 4 * kib;
  full.on_register = [&full] { return full.bytes_held == 0 ? Status() : Error(Errc::no_memory); };
  add_nic();
  const auto range = must(register_bytes(9 * kib));
  EXPECT_FALSE(range->is_registered_with(0));
  EXPECT_EQ(full.bytes_held, 0U);
}

}  // namespace
}  // namespace railyard::test
