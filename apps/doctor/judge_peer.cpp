#include <algorithm>
#include <set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

std::string_view fix_for_silence(const std::string& net) {
  if (net.starts_with("efa")) {
    return "the security group must allow all traffic to and from itself, in one availability zone";
  }
  if (net.starts_with("o2ib")) {
    return "check the cable, the switch and the route; on RoCE also the firewall (UDP port 4791), "
           "on InfiniBand the partition";
  }
  return net == "shm" ? "check that the peer runs, and is not stopped"
                      : "check the cable, the route, and the firewall for the rail's port";
}

/// The library's text begins by naming the peer and its rail, as the subject does.
std::string cause_alone(std::string_view text, const RailEnd& peer) {
  const std::string prefix = peer.nid + ": ";
  const std::size_t at = text.find(prefix);
  return std::string(at == std::string_view::npos ? text : text.substr(at + prefix.size()));
}

class PeerJudge {
 public:
  explicit PeerJudge(const Matrix& matrix) : matrix_(matrix) {
    for (const PairResult& pair : matrix.pairs) {
      if (pair.state == PairState::ok) {
        ++working_;
        working_local_.insert(pair.local);
        working_peer_.insert(pair.peer);
        working_nets_.insert(net_of(matrix.local_rails[pair.local]));
      }
      if (pair.state != PairState::other_net && pair.state != PairState::no_route) {
        ++joined_;
        joined_nets_.insert(net_of(matrix.local_rails[pair.local]));
      }
    }
  }

  Findings run() {
    if (working_ != 0) {
      findings_.add(fine(fmt::format("{} at {} answers on {} of {}", quote(matrix_.name),
                                     matrix_.address, working_, counted(joined_, "pair"))));
    }
    find_down_rails(matrix_.local_rails, "down here", "see the check of ports above");
    find_down_rails(matrix_.peer_rails, "down at the peer", "run `railyard doctor` there");
    for (const PairResult& pair : matrix_.pairs) {
      const std::string name = subject_of(pair);
      if (pair.state == PairState::unreachable) {
        findings_.add(name, judge_unreachable(pair));
      } else if (pair.state == PairState::stalls) {
        findings_.add(name, judge_stalled());
      } else if (pair.state == PairState::skipped) {
        findings_.add(name, not_applicable("not tried, since cross-memory attach would kill"));
      }
    }
    find_lonely_nets();
    return findings_;
  }

 private:
  /// Only the rail that is to blame, if the other works with some partner.
  [[nodiscard]] std::string subject_of(const PairResult& pair) const {
    const std::string& ours = matrix_.local_rails[pair.local].nid;
    const std::string& theirs = matrix_.peer_rails[pair.peer].nid;
    if (working_local_.contains(pair.local) == working_peer_.contains(pair.peer)) {
      return fmt::format("{} to {}", ours, theirs);
    }
    return working_local_.contains(pair.local) ? "to " + theirs : "from " + ours;
  }

  void find_down_rails(std::span<const RailEnd> rails, std::string_view summary,
                       std::string_view fix) {
    for (const RailEnd& rail : rails) {
      if (!rail.up && joined_nets_.contains(net_of(rail))) {
        const bool spare = working_nets_.contains(net_of(rail));
        findings_.add(rail.nid, {spare ? Verdict::warning : Verdict::failure, std::string(summary),
                                 std::string(fix)});
      }
    }
  }

  [[nodiscard]] Finding judge_unreachable(const PairResult& pair) const {
    // As in a fabric with a separate switch for each rail.
    if (working_local_.contains(pair.local) && working_peer_.contains(pair.peer)) {
      return {Verdict::warning, "no connection, though both rails work with other partners",
              "if they are not meant to meet, put them on different nets with --net; otherwise "
              "check the routes between them"};
    }
    const RailEnd& peer = matrix_.peer_rails[pair.peer];
    const Errc code = pair.error ? pair.error->code() : Errc::unreachable;
    const std::string cause = pair.error ? cause_alone(pair.error->detail(), peer) : "";
    return explain(
        Verdict::failure,
        Error(code, cause.empty() || cause.starts_with("no answer") ? "no answer" : cause),
        fix_for_silence(net_of(peer)));
  }

  [[nodiscard]] Finding judge_stalled() const {
    return {Verdict::failure, "connects, but a full-size message gets no answer",
            fmt::format("give both interfaces and every switch port between them the same MTU, and "
                        "test with `ping -M do -s SIZE`{}",
                        working_ == 0 ? "; or the peer's worker is not being polled" : "")};
  }

  /// Shared memory is left out: that it reaches no other host is no news.
  void find_lonely_nets() {
    const auto nets_of = [](std::span<const RailEnd> rails) {
      std::set<std::string> nets;
      std::ranges::transform(rails, std::inserter(nets, nets.end()), net_of);
      nets.erase("shm");
      return nets;
    };
    const std::set<std::string> ours = nets_of(matrix_.local_rails);
    const std::set<std::string> theirs = nets_of(matrix_.peer_rails);
    const Verdict verdict = joined_ == 0 ? Verdict::failure : Verdict::warning;
    const std::string same_nets = "give both the same nets with --net, here as for a node";
    for (const std::string& net : ours) {
      if (!theirs.contains(net)) {
        findings_.add(net, {verdict, "the peer has no rail on this net", same_nets});
      } else if (!joined_nets_.contains(net)) {
        findings_.add(net, {verdict, "both have this net, but no two rails of it can meet",
                            "use the same link layer, RoCE version and IP version at both ends, "
                            "and name the peer's interfaces in its --net"});
      }
    }
    for (const std::string& net : theirs) {
      if (!ours.contains(net)) {
        findings_.add(net, {verdict, "only the peer has a rail on this net", same_nets});
      }
    }
    findings_.or_else({Verdict::failure, "no rail of this node can reach the peer", same_nets});
  }

  const Matrix& matrix_;
  std::size_t working_ = 0;
  /// Pairs that are meant to work, and their nets.
  std::size_t joined_ = 0;
  std::set<std::string> joined_nets_;
  std::set<std::size_t> working_local_;
  std::set<std::size_t> working_peer_;
  std::set<std::string> working_nets_;
  Findings findings_;
};

Findings judge_peer(const Matrix& matrix) {
  if (matrix.discovered) {
    return PeerJudge(matrix).run();
  }
  if (matrix.discovered.error().code() == Errc::shut_down) {
    return not_applicable("not tried, since no node starts here");
  }
  return explain(Verdict::failure, matrix.discovered.error(),
                 "check the address, that a node listens there (--listen), and the firewall");
}

}  // namespace

std::vector<Finding> judge(const Matrix& matrix) {
  std::vector<Finding> findings = judge_peer(matrix).all();
  for (Finding& finding : findings) {
    finding.check = "peer";
  }
  return findings;
}

}  // namespace railyard::doctor
