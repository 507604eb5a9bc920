#include "node/node_core.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "lcore/eal.hpp"
#include "slowpath/tls.hpp"
#include "verbs/fork_safety.hpp"
#include "worker/wait.hpp"

namespace railyard {
namespace {

// A worker gets this long after the deadline to fence its lanes and tell its peers.
constexpr auto time_to_stop = std::chrono::seconds(2);
// A worker that has not read its mail by then, nor by the deadline, is not being polled.
constexpr auto time_to_notice = std::chrono::milliseconds(500);

CpuSet slow_path_cpus(const std::vector<std::shared_ptr<WorkerCore>>& workers) {
  CpuSet spare = library_cpus();
  for (const auto& worker : workers) {
    spare = spare.without(worker->lcore().cpus);
  }
  return spare.empty() ? library_cpus() : spare;
}

}  // namespace

Result<std::unique_ptr<NodeCore>> NodeCore::start(const Config& config) {
  if (in_forked_child()) {
    return forked_child_error();
  }
  if (char sample = 0; ::getentropy(&sample, sizeof sample) != 0) {
    return fail(Errc::system,
                "the kernel gives no random bytes; check that getrandom(2) is allowed");
  }
  if (const Status prepared = Tls::prepare(); !prepared) {
    return prepared.error();
  }
  auto settings = resolve_settings(config);
  if (!settings) {
    return settings.error();
  }
  if (settings->log_level) {
    set_log_level(*settings->log_level);
  }
  auto self = std::make_unique<NodeCore>(std::move(*settings));
  const Config& given = self->settings_.given;
  const std::vector<std::string> eal = given.eal_arguments();
  EalNeeds needs = self->settings_.eal_needs();
  // EAL keeps a folder for each prefix, so nodes with no name share one.
  if (given.is_set("name") || !eal.empty()) {
    needs.file_prefix = self->name();
  }
  verbs::decline_needless_fork_safety();
  if (const Status started = start_eal(eal, needs); !started) {
    return self->settings_.blame("eal", started.error());
  }
  WorkerCore::watch_for_forks();
  // Any `eal` setting asks for the lcores of an application that has started EAL itself.
  const bool lcores_from_eal =
      eal_is_ours() ? EalArguments(eal).chooses_lcores() : !eal.empty() && !given.is_set("workers");
  if (const Status assembled = self->assemble(lcores_from_eal); !assembled) {
    return assembled.error();
  }
  return self;
}

NodeCore::NodeCore(Settings settings)
    : settings_(std::move(settings)),
      incarnation_(std::max<std::uint64_t>(random_value<std::uint64_t>(), 1)) {
  if (settings_.name.empty()) {
    settings_.name = fmt::format("node-{}-{:08x}", ::getpid(), incarnation_ >> 32U);
  }
}

Status NodeCore::assemble(bool lcores_from_eal) {
  std::ignore = has_membarrier();  // Registers while the process has few threads, which is quicker.
  std::vector<Lcore> lcores = lcores_from_eal ? eal_lcores() : free_lcores(settings_.workers);
  auto slow_path = SlowPath::create(settings_, incarnation_, static_cast<unsigned>(lcores.size()));
  if (!slow_path) {
    return slow_path.error();
  }
  slow_path_ = std::move(*slow_path);
  proxy_ = slow_path_->proxy();
  address_ = slow_path_->address();
  paths_ = Access::share<PathCache>(slow_path_->path_cache().directory());

  auto keys = KeyTable::create(static_cast<unsigned>(lcores.size()));
  if (!keys) {
    return keys.error();
  }
  const auto await = [proxy = proxy_](std::unique_ptr<Revocation> revocation) {
    proxy->post([revocation = std::move(revocation)](SlowPath& slow) mutable {
      slow.revoker().add(std::move(revocation));
    });
  };
  const auto memory =
      std::make_shared<MemoryDomain>(incarnation_, std::move(*keys), await, slow_path_->registry(),
                                     settings_.session.fence_timeout);
  memory->is_in_poll = WorkerCore::in_callback;
  memory_ = memory;

  std::vector<std::weak_ptr<SessionHost>> hosts;
  for (Lcore& lcore : lcores) {
    auto host = SessionHost::create(
        {static_cast<unsigned>(workers_.size()), settings_.session, memory_, proxy_},
        lcore.numa_node);
    if (!host) {
      return host.error();
    }
    hosts.push_back(*host);
    workers_.push_back(
        std::make_shared<WorkerCore>(*host, std::move(lcore), settings_.idle, proxy_));
    (*host)->worker = workers_.back();
    memory->workers.push_back(workers_.back());
    handles_.push_back(Access::share<Worker>(workers_.back()));
  }
  memory->on_region_lost = [hosts = std::move(hosts)] {
    for (const auto& known : hosts) {
      if (const auto host = known.lock()) {
        host->loop().mailbox().post([&worker = *host] { worker.fail_lost_transfers(); });
      }
    }
  };
  Status started = slow_path_->start(workers_, slow_path_cpus(workers_));
  slow_thread_ = slow_path_->thread_id();
  return started;
}

Result<Worker> NodeCore::attach(Pinning pinning) {
  const CpuSet here = CpuSet::of_this_thread();
  using enum WorkerCore::State;
  const auto claim_first = [this](const auto& suits) {
    return std::ranges::find_if(
        workers_, [&](const auto& worker) { return suits(*worker) && worker->claim(dedicated); });
  };
  const auto is_unused = [](const WorkerCore& worker) { return worker.state() == unused; };
  auto found = claim_first(
      [&](const WorkerCore& worker) { return is_unused(worker) && worker.lcore().cpus == here; });
  found = found != workers_.end() ? found : claim_first(is_unused);
  found = found != workers_.end() ? found : claim_first([](const WorkerCore&) { return true; });
  if (found == workers_.end()) {
    return workers_.front()->stopped()
               ? Error(Errc::shut_down)
               : fail(Errc::in_use, "all {} workers are in use; ask for more with --workers",
                      workers_.size());
  }
  const CpuSet& cpus = (*found)->lcore().cpus;
  if (pinning == Pinning::pin && !on_eal_lcore() && !cpus.pin_this_thread()) {
    log(LogLevel::warning, "cannot pin a worker to CPU {}", cpus.to_string());
  }
  (*found)->attach(false);
  return handle((*found)->host()->index());
}

Status NodeCore::launch(const Function<void(const Worker&)>& setup, Pinning pinning) {
  const std::lock_guard lock(mutex_);
  if (!slow_path_) {
    return Error(Errc::shut_down);
  }
  const bool floats = pinning == Pinning::leave;
  const Lcore anywhere{library_cpus()};
  const std::size_t before = threads_.size();
  for (const auto& worker : workers_) {
    const bool was_running = worker->running();
    if (!worker->claim(WorkerCore::State::launched)) {
      continue;
    }
    Wait ready;
    const std::string name = fmt::format("railyard-w{}", worker->host()->index());
    const Lcore& lcore = floats ? anywhere : worker->lcore();
    auto thread = LcoreThread::start(lcore, name, [this, worker, floats, &setup, &ready] {
      worker->attach(floats);
      if (setup) {
        worker->host()->run([&] { setup(handle(worker->host()->index())); });
      }
      ready.finish();
      worker->run();
    });
    if (!thread) {
      worker->release(was_running ? WorkerCore::State::detached : WorkerCore::State::unused);
      return thread.error();
    }
    if (floats) {
      worker->release_cpu();
    }
    threads_.push_back(std::move(*thread));
    ready.until_finished();
  }
  return threads_.size() == before ? fail(Errc::in_use, "there is no unused worker to launch")
                                   : Status();
}

Result<ClusterKeys> NodeCore::read_keys() const {
  if (settings_.key_file.empty()) {
    return fail(Errc::invalid_argument, "the node has no key file; start it with key-file");
  }
  return read_cluster_keys(settings_.key_file);
}

Status NodeCore::shutdown(Deadline deadline) {
  if (in_callback()) {
    return Error(Errc::would_deadlock);
  }
  const std::lock_guard lock(mutex_);
  if (!slow_path_) {
    return {};
  }
  proxy_->post([](SlowPath& slow) { slow.connections().refuse_new_sessions(); });
  stop_workers(deadline);
  threads_.clear();
  slow_path_.reset();
  bool cut_short = false;
  for (const auto& worker : workers_) {
    worker->release_cpu();
    worker->disown();
    cut_short = cut_short || worker->host()->cut_short();
  }
  if (!std::ranges::all_of(workers_, &WorkerCore::stopped)) {
    return fail(Errc::timed_out, "a worker is not being polled; it will stop at its next poll");
  }
  return cut_short
             ? fail(Errc::timed_out, "some operations had not ended by the deadline, and failed")
             : Status();
}

void NodeCore::stop_workers(Deadline deadline) {
  const Deadline unpolled_after = std::max(deadline, after(time_to_notice));
  // A call that one worker has accepted may need any session of any worker.
  for (const auto& worker : workers_) {
    worker->request_refusal_of_calls();
  }
  await_workers(deadline,
                [](const WorkerCore& worker) { return worker.host()->has_answered_all_calls(); });
  for (const auto& worker : workers_) {
    worker->request_stop(deadline);
  }
  const Deadline limit =
      std::clamp(deadline, Clock::now(), no_deadline - time_to_stop) + time_to_stop;
  await_workers(limit, [unpolled_after](const WorkerCore& worker) {
    return worker.stopped() || (!worker.host()->refuses_calls() && Clock::now() >= unpolled_after);
  });
}

void NodeCore::await_workers(Deadline limit, const Function<bool(const WorkerCore&)>& is_done) {
  const auto is_pending = [&](const auto& worker) { return !is_done(*worker); };
  while (std::ranges::any_of(workers_, is_pending) && Clock::now() < limit) {
    // Workers that no thread has are stopped from this one. It takes turns with the application's
    // threads, which may need a worker to answer their calls.
    std::size_t work = 0;
    for (const auto& worker : workers_) {
      const WorkerCore::Borrow borrow(*worker);
      work += borrow.work() + (worker->may_poll() ? worker->poll() : 0);
    }
    if (work == 0) {
      Wait().pause();
    }
  }
}

}  // namespace railyard
