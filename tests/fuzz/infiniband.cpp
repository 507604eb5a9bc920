// What an InfiniBand fabric brings: the subnet administrator's replies.

#include "fuzz/target.hpp"
#include "path_cache/mad.hpp"
#include "path_cache/sa_bytes.hpp"
#include "support/expect.hpp"

namespace railyard::test::fuzz {
namespace {

void read_sa_reply(Bytes input) {
  using namespace path_cache;
  require(id_of(input).has_value() == (input.size() >= 24));
  accepted(read_subscription(input));
  accepted(read_subscriptions(input));
  require(!read_notice(input) || acknowledge_report(input));
  for (const auto& destination : {std::optional<Gid>(), std::optional(host_gid(1))}) {
    const auto paths = read_paths(input, host_gid(0), destination);
    for (const PathRecord& path : accepted(paths) ? *paths : std::vector<PathRecord>()) {
      require(path.sgid == host_gid(0) && path.dgid == destination.value_or(path.dgid));
      require(path.dlid != 0 && path.mtu >= 256 && path.mtu <= 4096);
    }
  }
}

std::vector<Buffer> sa_reply_samples() {
  using namespace path_cache;
  return {table_answer(ask_for_paths(7, host_gid(0), {}, 127), paths_to_hosts(1, 2)),
          table_answer(ask_for_paths(7, host_gid(0), {}, 1), paths_to_hosts(1, 3, 1), 72),
          answer_to(ask_to_subscribe(7, Trap::in_service, true), 200),
          answer_to(ask_for_subscriptions(7, host_gid(0)), 128), report_of(65, host_gid(4))};
}

}  // namespace

const Target sa_replies{"sa_replies", read_sa_reply, sa_reply_samples};

}  // namespace railyard::test::fuzz
