#include "perf/job.hpp"

#include <array>
#include <cstdlib>
#include <memory>

#include "base/socket.hpp"
#include "perf/hosts.hpp"
#include "perf/protocol.hpp"
#include "perf/server.hpp"

namespace railyard::perf {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
};

// Slurm comes last, since an `mpirun` inside an allocation inherits its variables. SLURM_NTASKS
// would not do: a batch script has it too.
constexpr auto launchers = std::to_array<Launcher>({
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
});

/// The address by which this host would reach `peer`. Nothing is sent.
Result<std::string> address_towards(const Endpoint& peer) {
  const auto addresses = resolve(peer.host, peer.port);
  if (!addresses) {
    return addresses.error();
  }
  const SocketAddress& to = addresses->front();
  const Fd probe(::socket(to.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || ::connect(probe.get(), to.data(), to.size()) != 0) {
    return fail(Errc::unreachable, "this host has no route to {}; check --rendezvous", to.host());
  }
  return SocketAddress::local_of(probe).host();
}

/// One command line serves all ranks, so the port of `--listen` does not count.
Result<Node> start_rank(const Job& job, Config config) {
  Result<std::string> host = job.rendezvous.host;
  if (config.is_set("listen")) {
    const auto given = Endpoint::parse(config.get("listen"), 0);
    host = given ? Result<std::string>(given->host) : given.error();
  } else if (job.rank != 0) {
    host = address_towards(job.rendezvous);
  }
  const std::uint16_t port = job.rank == 0 ? job.rendezvous.port : 0;
  const Status set = host ? config.set("listen", Endpoint{*host, port}.to_string()) : host.error();
  return set ? Node::start(config) : set.error();
}

/// Rank 0's list. It leaves each join unanswered until the end, which keeps that rank serving.
class Rendezvous {
 public:
  explicit Rendezvous(const Job& job) : addresses_(job.size), joins_(job.size) {
    addresses_.front() = job.rendezvous.to_string();
  }

  void admit(const Message& request, Responder responder) {
    const auto member = decode_member(request.payload());
    if (const Status fits = member ? check(*member) : member.error(); !fits) {
      apps::refuse(responder, fits.error());
      return;
    }
    addresses_[member->rank] = member->address;
    joins_[member->rank] = std::move(responder);
    ++present_;
  }

  std::span<const std::string> close_when_full(const Worker& worker, Deadline deadline) {
    while (present_ < addresses_.size() && Clock::now() < deadline) {
      worker.poll_or_sleep(deadline);
    }
    closed_ = true;
    return addresses_;
  }

  void release() {
    for (Responder& join : joins_) {
      if (join) {
        apps::answer(join, Buffer());
      }
    }
  }

 private:
  Status check(const Member& member) const {
    if (closed_) {
      return fail(Errc::timed_out, "rank {} came too late; raise --join-timeout", member.rank);
    }
    if (member.size != addresses_.size() || member.rank >= member.size ||
        !addresses_[member.rank].empty()) {
      return fail(Errc::rejected, "another job meets here; give each a port in --rendezvous");
    }
    return {};
  }

  std::vector<std::string> addresses_;
  std::vector<Responder> joins_;
  std::size_t present_ = 1;
  bool closed_ = false;
};

Status lead(const Job& job, const Worker& worker, const RunPattern& run_tests) {
  const auto rendezvous = std::make_shared<Rendezvous>(job);
  worker.on_call(handler::join, [rendezvous](const Message& request, Responder responder) {
    rendezvous->admit(request, std::move(responder));
  });
  Status verdict = run_tests(worker, rendezvous->close_when_full(worker, after(job.join_timeout)));
  rendezvous->release();
  return verdict;
}

/// The node waits between attempts, by `reconnect-min` and `reconnect-max`.
Status follow(const Job& job, const Worker& worker, const std::string& address) {
  const std::string leader = job.rendezvous.to_string();
  for (const Deadline deadline = after(job.join_timeout);;) {
    const auto session = worker.connect(leader);
    const Status checked =
        session ? apps::check_daemon_and_wait(*session, no_deadline) : session.error();
    const auto released =
        checked ? session->call_and_wait(handler::join, encode(Member{job.rank, job.size, address}))
                : checked.error();
    if (released) {
      return {};
    }
    const Error& error = released.error();
    if (error.code() == Errc::unknown_handler) {
      return fail(error.code(), "{} is not rank 0; choose a free port in --rendezvous", leader);
    }
    if (!session || error.code() != Errc::unreachable || Clock::now() >= deadline) {
      return fail(error.code(), "rank {}, with rank 0: {}", job.rank, error.detail());
    }
  }
}

}  // namespace

Result<Job> Job::from_environment(Endpoint rendezvous, Duration join_timeout) {
  for (const Launcher& launcher : launchers) {
    const char* const rank_text = ::secure_getenv(launcher.rank);
    const char* const size_text = ::secure_getenv(launcher.size);
    if (rank_text == nullptr || size_text == nullptr) {
      continue;
    }
    const auto size = parse_number(size_text, 2, most_hosts);
    const auto rank = size ? parse_number(rank_text, 0, *size - 1) : size;
    if (!rank) {
      return fail(Errc::bad_config, "{}: {}; check the launcher's count of processes",
                  size ? launcher.rank : launcher.size, rank.error().detail());
    }
    return Job{static_cast<std::uint32_t>(*rank), static_cast<std::uint32_t>(*size),
               std::move(rendezvous), join_timeout};
  }
  return fail(Errc::bad_config,
              "no launcher gave a rank; start it with mpirun or srun, or name "
              "running daemons with --hosts");
}

Status run_job(const Job& job, Config config, const RunPattern& run_tests) {
  auto node = start_rank(job, std::move(config));
  const auto worker = node ? node->attach() : node.error();
  if (!worker) {
    return worker.error();
  }
  Server server(*node);
  server.install(*worker);
  Status verdict =
      job.rank == 0 ? lead(job, *worker, run_tests) : follow(job, *worker, node->address());
  // This leaves time for the answers to the joins. Anything slower is for a dead host.
  (void)node->shutdown(after(std::chrono::seconds(10)));
  return verdict;
}

}  // namespace railyard::perf
