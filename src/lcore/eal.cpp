#include "lcore/eal.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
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
#include "lcore/telemetry_socket.hpp"
#include "lcore/thread.hpp"

namespace railyard {
namespace {

// Address space only: pages are touched as they are used.
constexpr std::string_view default_megabytes = "1024";
constexpr std::size_t complaints_kept = 4;

std::atomic<bool> eal_is_ours = false;  // NOLINT(*-non-const-global-variables)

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

bool has_option(std::span<const std::string> arguments, std::string_view name) {
  return std::ranges::any_of(arguments, [&](const std::string& argument) {
    return argument == name || argument.starts_with(std::string(name) + "=");
  });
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

std::vector<std::string> command_line(std::span<const std::string> arguments,
                                      std::string_view file_prefix) {
  std::vector<std::string> line = {"railyard"};
  if (arguments.empty()) {
    line.insert(line.end(),
                {"--no-huge", "--no-pci", "--no-shconf", "-m", std::string(default_megabytes),
                 "--lcores", fmt::format("0@({})", CpuSet::of_process().to_string())});
    if (!offers_telemetry(file_prefix)) {
      line.emplace_back("--no-telemetry");
    }
  }
  line.insert(line.end(), arguments.begin(), arguments.end());
  if (!has_option(arguments, "--file-prefix")) {
    line.insert(line.end(), {"--file-prefix", std::string(file_prefix)});
  }
  return line;
}

Status initialise(std::vector<std::string> line, std::string& first_complaints) {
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
  const int used = rte_eal_init(static_cast<int>(line.size()), pointers.data());
  complaints = nullptr;

  for (const std::string& complaint : heard) {
    log(LogLevel::info, "{}", complaint);
  }
  heard.resize(std::min(heard.size(), complaints_kept));
  first_complaints = join(heard, "; ");
  if (used < 0) {
    return fail(rte_errno == EINVAL ? Errc::bad_config : Errc::system,
                "EAL did not start ({}); check the arguments before '--', add --no-huge if there "
                "are no huge pages, or give none for defaults that need neither them nor root",
                heard.empty() ? errno_text(rte_errno) : first_complaints);
  }
  if (static_cast<std::size_t>(used) + 1 < line.size()) {
    return fail(Errc::bad_config, "{} is not an EAL argument; move it after '--'",
                quote(pointers[static_cast<std::size_t>(used) + 1]));
  }
  return {};
}

}  // namespace

Status start_eal(std::span<const std::string> arguments, std::string_view file_prefix) {
  Attempt& attempt = only_attempt();
  const std::lock_guard lock(attempt.mutex);
  if (attempt.outcome || rte_lcore_count() > 0) {
    return attempt.outcome.value_or(Status());
  }
  if (has_option(arguments, "--help") || has_option(arguments, "-h")) {
    return fail(Errc::bad_config, "EAL would print its help and exit; see `dpdk-testpmd --help`");
  }
  eal_is_ours = true;
  // On a thread of its own, because EAL pins its caller and makes it the main lcore.
  Status result;
  auto thread = start_thread("eal-init", CpuSet::of_process(), [&] {
    guard_telemetry_sockets(
        [&] { result = initialise(command_line(arguments, file_prefix), attempt.complaints); });
  });
  if (!thread) {
    return thread.error();
  }
  thread->join();
  attempt.outcome = result;
  return result;
}

std::string eal_complaints() {
  Attempt& attempt = only_attempt();
  const std::lock_guard lock(attempt.mutex);
  return attempt.complaints;
}

CpuSet library_cpus() {
  CpuSet spare = CpuSet::of_process();
  for (unsigned id = 0; !eal_is_ours && id < RTE_MAX_LCORE; ++id) {
    spare = rte_lcore_is_enabled(id) != 0 ? spare.without(CpuSet(rte_lcore_cpuset(id))) : spare;
  }
  return spare.empty() ? CpuSet::of_process() : spare;
}

bool on_eal_lcore() {
  return rte_lcore_id() != LCORE_ID_ANY && rte_lcore_is_enabled(rte_lcore_id()) != 0;
}

}  // namespace railyard
