#include "lcore/eal.hpp"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>
#include <vector>

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_log.h>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "lcore/cpu_set.hpp"
#include "lcore/muted_output.hpp"
#include "lcore/telemetry_socket.hpp"
#include "lcore/thread.hpp"

namespace railyard {
namespace {

constexpr std::size_t complaints_kept = 4;

std::atomic<bool> started_by_us = false;  // NOLINT(*-non-const-global-variables)

/// EAL allows one attempt per process.
struct Attempt {
  std::mutex mutex;
  std::optional<Status> outcome;
  std::string complaints;
};

Attempt& only_attempt() {
  static Attempt attempt;
  return attempt;
}

/// Where EAL's log lines go while this thread initialises it, in case that fails.
thread_local std::vector<std::string>* complaints =
    nullptr;  // NOLINT(*-non-const-global-variables)

ssize_t take_eal_line(void* /*cookie*/, const char* text, std::size_t size) {
  const std::string_view line = trim({text, size});
  const bool serious = rte_log_cur_msg_loglevel() <= static_cast<int>(RTE_LOG_ERR);
  if (serious && complaints != nullptr) {
    complaints->emplace_back(line);
  } else {
    log(serious ? LogLevel::warning : LogLevel::info, "{}", line);
  }
  return static_cast<ssize_t>(size);
}

bool offers_telemetry(std::string_view file_prefix) {
  if (file_prefix == shared_file_prefix) {
    return false;
  }
  const Status prepared = prepare_telemetry_socket(file_prefix);
  if (!prepared) {
    log(LogLevel::info, "there is no DPDK telemetry: {}; set RUNTIME_DIRECTORY to a folder for it",
        prepared.error().detail());
  }
  return prepared.has_value();
}

/// The CPUs that a thread can be moved to, which a cgroup may keep fewer than the machine's.
CpuSet permitted_cpus() {
  const CpuSet before = CpuSet::of_this_thread();
  std::vector<unsigned> all(CPU_SETSIZE);
  std::iota(all.begin(), all.end(), 0U);
  std::ignore = CpuSet::of(all).pin_this_thread();
  const CpuSet permitted = CpuSet::of_this_thread();
  std::ignore = before.pin_this_thread();
  return permitted;
}

Error refusal(const EalPlan& plan, int error, std::string_view cause) {
  if (error == EINVAL && !plan.arguments.options().empty()) {
    return fail(Errc::bad_config, "EAL did not start ({}); correct its arguments", cause);
  }
  if (plan.uses_huge_pages() && (error == EACCES || error == ENOMEM)) {
    return fail(Errc::system,
                "EAL did not start ({}); {} calls for huge pages, so reserve them as `railyard "
                "doctor` suggests, or {}",
                cause, plan.huge_pages_for,
                plan.arguments.find(EalArguments::Topic::needs_huge_pages) != nullptr
                    ? "remove it"
                    : "add --no-huge");
  }
  return fail(Errc::system, "EAL did not start ({}); {}", cause,
              plan.arguments.options().empty()
                  ? "check `ulimit -v`, and that DPDK's libraries are all of one release"
                  : "check its arguments, or give none");
}

std::filesystem::path folder_of_call(const char* name) {
  Dl_info found{};
  return ::dladdr(::dlsym(RTLD_DEFAULT, name), &found) != 0
             ? std::filesystem::path(found.dli_fname).parent_path()
             : "";
}

/// EAL fails unless it can load all of DPDK's drivers, and some of those link a verbs provider. A
/// provider works only with the libibverbs of its own release. So if the process has another than
/// the one beside DPDK, such as conda's, its providers must be loaded first, to be the ones linked.
void load_matching_verbs_providers() {
  const std::filesystem::path verbs = folder_of_call("ibv_get_device_list");
  std::error_code ignored;
  if (!verbs.empty() &&
      !std::filesystem::equivalent(verbs, folder_of_call("rte_eal_init"), ignored)) {
    for (const char* const provider : {"libmana.so.1", "libmlx4.so.1", "libmlx5.so.1"}) {
      ::dlopen((verbs / provider).c_str(), RTLD_NOW);
    }
  }
}

Status initialise(const EalPlan& plan, std::string& first_complaints) {
  load_matching_verbs_providers();
  std::vector<std::string> line = plan.command_line();
  line.insert(line.begin(), "railyard");
  if (plan.arguments.find(EalArguments::Topic::telemetry) == nullptr &&
      !offers_telemetry(plan.file_prefix)) {
    line.emplace_back("--no-telemetry");
  }
  std::vector<char*> pointers;
  pointers.reserve(line.size() + 1);
  for (std::string& argument : line) {
    pointers.push_back(argument.data());
  }
  pointers.push_back(nullptr);

  static FILE* const stream =
      ::fopencookie(nullptr, "w", {nullptr, take_eal_line, nullptr, nullptr});
  rte_openlog_stream(stream);
  std::vector<std::string> heard;
  complaints = &heard;
  // EAL prints its usage when it refuses a value.
  std::optional<MutedOutput> muted;
  if (!plan.arguments.options().empty()) {
    muted.emplace();
  }
  const bool started = rte_eal_init(static_cast<int>(line.size()), pointers.data()) >= 0;
  const int error = rte_errno;
  muted.reset();
  complaints = nullptr;

  for (const std::string& complaint : heard) {
    log(LogLevel::info, "{}", complaint);
  }
  heard.resize(std::min(heard.size(), complaints_kept));
  first_complaints = join(heard, "; ");
  return started ? Status()
                 : refusal(plan, error, heard.empty() ? errno_text(error) : first_complaints);
}

}  // namespace

Status start_eal(std::span<const std::string> arguments, const EalNeeds& needs) {
  Attempt& attempt = only_attempt();
  const std::lock_guard lock(attempt.mutex);
  if (attempt.outcome || rte_lcore_count() > 0) {
    return attempt.outcome.value_or(Status());
  }
  const EalPlan plan{EalArguments(arguments), needs};
  // On a thread of its own, because EAL pins its caller and makes it the main lcore.
  Status result;
  auto thread = start_thread("eal-init", CpuSet::of_process(), [&] {
    if (const Status checked = plan.check(permitted_cpus()); !checked) {
      result = fail(Errc::bad_config, "EAL did not start: {}", checked.error().detail());
      return;
    }
    started_by_us = true;
    guard_telemetry_sockets([&] { result = initialise(plan, attempt.complaints); });
    attempt.outcome = result;
  });
  if (!thread) {
    return thread.error();
  }
  thread->join();
  return result;
}

bool eal_is_ours() { return started_by_us; }

std::string eal_complaints() {
  Attempt& attempt = only_attempt();
  const std::lock_guard lock(attempt.mutex);
  return attempt.complaints;
}

CpuSet library_cpus() {
  CpuSet spare = CpuSet::of_process();
  for (unsigned id = 0; !started_by_us && id < RTE_MAX_LCORE; ++id) {
    spare = rte_lcore_is_enabled(id) != 0 ? spare.without(CpuSet(rte_lcore_cpuset(id))) : spare;
  }
  return spare.empty() ? CpuSet::of_process() : spare;
}

bool on_eal_lcore() {
  return rte_lcore_id() != LCORE_ID_ANY && rte_lcore_is_enabled(rte_lcore_id()) != 0;
}

}  // namespace railyard
