#pragma once

// Every pair of a local rail and a peer's, each tried alone.

#include <optional>
#include <string>
#include <vector>

#include <railyard/node.hpp>

namespace railyard::doctor {

enum class PairState : std::uint8_t {
  ok,
  other_net,
  /// On one net, but the driver rules it out: another host's shared memory, or another IP version.
  no_route,
  down,
  unreachable,
  /// It connects, which takes only small packets, but a full-size message is not answered.
  stalls,
  skipped,
};

struct RailEnd {
  std::string nid;
  bool up = true;
  std::string device{};  ///< of a local rail
};

struct PairResult {
  std::size_t local = 0;  ///< an index into `Matrix::local_rails`
  std::size_t peer = 0;
  PairState state = PairState::other_net;
  Duration round_trip{};
  std::optional<Error> error{};
};

struct Matrix {
  std::string address;
  Status discovered{};
  std::string name{};
  std::vector<RailEnd> local_rails{};
  std::vector<RailEnd> peer_rails{};
  std::vector<PairResult> pairs{};  ///< row by row
};

struct MatrixPlan {
  std::string address;
  std::optional<unsigned> peer_worker;
  /// How long pairs are waited for while none answers.
  Duration patience;
  bool skip_shm;
};

/// Makes the calling thread a worker of `node`.
Matrix try_pairs(Node& node, const MatrixPlan& plan);

/// `o2ib1` of `10.0.0.5@o2ib1`.
inline std::string net_of(const RailEnd& rail) { return rail.nid.substr(rail.nid.rfind('@') + 1); }

}  // namespace railyard::doctor
