#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/errors.hpp"
#include "base/immovable.hpp"
#include "doctor/gather.hpp"

namespace railyard::doctor {
namespace {

/// A process that exits with what `body` returns, or is killed when this is destroyed.
class Child : Immovable {
 public:
  explicit Child(const auto& body) : id_(::fork()) {
    if (id_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::_exit(body());
    }
  }
  ~Child() {
    if (id_ > 0) {
      ::kill(id_, SIGKILL);
      wait();
    }
  }

  /// Negative if it could not be started.
  [[nodiscard]] pid_t id() const { return id_; }

  /// As from `waitpid`.
  int wait() {
    int status = 0;
    const pid_t id = std::exchange(id_, -1);
    TEMP_FAILURE_RETRY(::waitpid(id, &status, 0));
    return status;
  }

 private:
  pid_t id_;
};

/// An errno, or 0.
int read_from(pid_t sibling, int& word) {
  ::prctl(PR_SET_DUMPABLE, 0);  // A filter that kills must leave no core file.
  int copy = 0;
  const iovec local{&copy, sizeof copy};
  const iovec remote{&word, sizeof word};
  return ::process_vm_readv(sibling, &local, 1, &remote, 1, 0) < 0 ? errno : 0;
}

}  // namespace

// Siblings, like two nodes: Yama lets a parent read its child where it stops everyone else.
AttachFacts try_attach() {
  AttachFacts facts{
      .yama_scope = static_cast<unsigned>(number_in("/proc/sys/kernel/yama/ptrace_scope")),
      .seccomp = ::prctl(PR_GET_SECCOMP) > 0};
  (void)std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, there would be no status to wait for.
  int word = 0;
  const Child owner([] { return ::pause(); });
  if (owner.id() < 0) {
    facts.tried = system_error("start a process");
    return facts;
  }
  Child reader([&] { return read_from(owner.id(), word); });
  if (reader.id() < 0) {
    facts.tried = system_error("start a process");
    return facts;
  }
  const int status = reader.wait();
  facts.killed = WIFSIGNALED(status);
  facts.error = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  return facts;
}

}  // namespace railyard::doctor
