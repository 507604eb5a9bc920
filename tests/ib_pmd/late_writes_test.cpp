// Whole nodes on two rails of a model whose NICs acknowledge writes long before they land.

#include <atomic>

#include "node/rig.hpp"
#include "support/model.hpp"

namespace railyard::test {
namespace {

class LateWrites : public testing::TestWithParam<const char*> {
 protected:
  static constexpr std::size_t size = 2 * mib;

  static Overrides on_two_rails() {
    return {{"net", fmt::format("o2ib0(mlx5_0;{0}),o2ib1(mlx5_1;{0})", GetParam())},
            {"credit-pool", "64"},
            {"send-credits", "64"}};
  }
  static std::array<std::uint64_t, 2> writes() {
    return {counter("mlx5_0", "writes"), counter("mlx5_1", "writes")};
  }

  void until(const std::function<bool()>& condition) { poll_until({&client, &server}, condition); }

  /// Runs `round` with new bytes in the source, until one has been striped over both rails.
  void until_striped(const std::function<void()>& round) {
    for (std::uint64_t seed = 1; seed < 100 && !HasFailure(); ++seed) {
      std::ranges::copy(pattern(size, seed), source.begin());
      const auto before = writes();
      round();
      if (const auto now = writes(); now[0] > before[0] && now[1] > before[1]) {
        return;
      }
    }
    FAIL() << "no put used both rails, or one went wrong";
  }

  End server{on_two_rails()};
  End client{on_two_rails()};
  Data source = Data(size);
  Data target = Data(size);
  Region local = must(client.node.register_memory(source, Rights::none));
  Region remote = must(server.node.register_memory(target, Rights::write));
  Session session = must(client.worker.connect(server.node.address()));
};

INSTANTIATE_TEST_SUITE_P(Mlx5, LateWrites,
                         testing::Values("qp=rc", "qp=rc;path=verbs", "qp=xrc",
                                         "qp=xrc;path=verbs"));

TEST_P(LateWrites, HaveLandedWhenTheirPutEndsOrNotifies) {
  constexpr HandlerId landed = 9;
  server.worker.on_message(landed, [&](const Message&) { EXPECT_TRUE(same(target, source)); });
  const Key key = remote.key();
  for (const auto& notify : {std::optional(Notification{landed, {}}), {}}) {
    until_striped([&] {
      Ending put;
      must(session.put({&local, 0, &key, 0, size}, {put.callback(), no_deadline, notify}));
      until([&] { return put.status.has_value(); });
      EXPECT_THAT(*put.status, Succeeds());
      EXPECT_TRUE(same(target, source));
    });
  }
}

TEST_P(LateWrites, DoNotLandAfterARevocation) {
  until_striped([&] {
    const Key key = must(remote.issue_key(0, size, Rights::write));
    Ending put;
    must(session.put({&local, 0, &key, 0, size}, {put.callback()}));
    until([&] { return put.status.has_value(); });
    std::atomic<bool> revoked = false;
    must(remote.revoke(key, [&] { revoked = true; }));
    until([&] { return revoked.load(); });
    std::ranges::fill(target, std::byte{0});
  });
  remote = {};  // The model lets what is still on its way land now.
  EXPECT_TRUE(same(target, Data(size)));
}

}  // namespace
}  // namespace railyard::test
