// The public calls that revoke a `Lease`.

#include "memory/lease.hpp"

#include "base/errors.hpp"
#include "base/fork.hpp"
#include "worker/wait.hpp"

namespace railyard {
namespace {

Status may_revoke(const LeaseCore* core) {
  if (in_forked_child()) {
    return forked_child_error();
  }
  return core != nullptr
             ? Status()
             : fail(Errc::invalid_argument, "the lease is empty, or has been moved from");
}

}  // namespace

Status Lease::revoke(const Worker& worker, Completion&& on_done) const {
  if (Status may = may_revoke(core_); !may) {
    return may;
  }
  if (!on_done) {
    core_->revoke({});
    return {};
  }
  core_->revoke([host = Access::shared<WorkerCore>(worker).host(),
                 callback = std::make_shared<Completion>(std::move(on_done))] {
    const auto report = [callback] { (*callback)({}); };
    if (!host->loop().mailbox().post([&its_host = *host, report] { its_host.run(report); })) {
      report();  // The pages are the caller's again, even if its worker has stopped.
    }
  });
  return {};
}

Status Lease::revoke_and_wait() const {
  if (Status may = may_revoke(core_); !may) {
    return may;
  }
  if (WorkerCore::in_callback()) {
    return Error(Errc::would_deadlock);
  }
  Wait wait(core_->domain());
  core_->revoke([&wait] { wait.finish(); });
  wait.until_finished();
  return {};
}

}  // namespace railyard
