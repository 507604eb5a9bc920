#include <algorithm>

#include "base/errors.hpp"
#include "base/units.hpp"
#include "doctor/judge.hpp"

namespace railyard::doctor {
namespace {

constexpr std::string_view allow_the_call =
    "allow process_vm_readv in the seccomp filter (Docker: `--cap-add SYS_PTRACE`; systemd: "
    "`SystemCallFilter=process_vm_readv`)";
constexpr unsigned yama_locked = 3;

Finding refused(std::string_view cause, std::string_view fix) {
  return {Verdict::warning, fmt::format("{}, so shared memory copies large messages twice", cause),
          std::string(fix)};
}

}  // namespace

bool uses_attach(std::span<const RailSpec> nets) {
  return nets.empty() || std::ranges::any_of(nets, [](const RailSpec& spec) {
           const auto setting = spec.settings.find("attach");
           return spec.net.type == NetType::shm &&
                  (setting == spec.settings.end() || parse_switch(setting->second).value_or(true));
         });
}

Findings check_attach(const Facts& facts) {
  const AttachFacts& attach = facts.attach;
  if (!uses_attach(facts.requirements.nets)) {
    return not_applicable("--net does without cross-memory attach");
  }
  if (!attach.tried) {
    return explain(Verdict::warning, attach.tried.error(), "raise `ulimit -u`, and try again");
  }
  if (attach.killed) {
    return Finding{Verdict::failure,
                   "a process that reads another's memory is killed, and so a node would be",
                   fmt::format("{}; or use `--net 'shm(;attach=off),tcp'`", allow_the_call)};
  }
  if (attach.error == 0) {
    return fine("one process can read another's memory");
  }
  if (attach.error == EPERM && attach.yama_scope != 0) {
    return refused(fmt::format("Yama's ptrace_scope is {}", attach.yama_scope),
                   attach.yama_scope >= yama_locked
                       ? "set kernel.yama.ptrace_scope to 0 in /etc/sysctl.d, and reboot"
                       : "`sudo sysctl kernel.yama.ptrace_scope=0`, which lets a user's processes "
                         "debug each other; or give the nodes CAP_SYS_PTRACE");
  }
  if (attach.seccomp) {
    return refused("a seccomp filter forbids cross-memory attach", allow_the_call);
  }
  return refused("cross-memory attach fails: " + errno_text(attach.error),
                 attach.error == ENOSYS ? "use a kernel with CONFIG_CROSS_MEMORY_ATTACH"
                                        : "allow ptrace in the AppArmor or SELinux policy");
}

}  // namespace railyard::doctor
