// What the kernel's umad device does and the fabric simulator, ibsim, does not. It is preloaded,
// before libumad2sim, into OpenSM and every client.
//
// - ibsim carries only 224 bytes of a MAD. A longer answer goes through a file, while its header
//   crosses the fabric and can be lost there. So RMPP itself is not simulated.
// - ibsim gives Reports only to a subnet manager. Whoever registers for them poses as one that is
//   not active. As in the kernel, only one process of a port can.
// - libumad2sim neither repeats a request nor times it out, so one that is not answered would hang
//   OpenSM's sweeps for good. That happens when two managers meet.
// - libumad2sim crashes when a MAD comes for a port that has been closed, so none is.
//
// UMAD_SHIM_FOLDER   for those files, and for `requests`: a line for each that reaches the SA
// UMAD_SHIM_DENY     if set, the device cannot be opened
// UMAD_SHIM_GRH      if set, the port requires a GRH, and the SA hears only its well-known GID
// UMAD_SHIM_HARDENED if set, the SA drops this process's queries for tables without a destination
// UMAD_SHIM_DEAF     if set, registering for Reports succeeds but brings none. OpenSM then has no
//                    new manager to sweep the subnet for, which would distort a benchmark

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sm.h>

namespace {

constexpr int whole_mad = 256;
constexpr int carried_by_ibsim = 224;
constexpr int sa_header = offsetof(umad_sa_packet, data);
/// In place of the RMPP type. The file's number follows the SA header.
constexpr std::uint8_t in_a_file = 0xee;

constexpr std::chrono::milliseconds repeat_interval(500);

/// The process's pose as a manager.
struct Pose {
  int port = -1;
  int lock = -1;
  int issm = -1;
  __be64 guid = 0;
} pose;

/// A long answer that has not found a buffer to fit it yet.
thread_local std::vector<char> waiting;

struct Unanswered {
  int port;
  int agent;
  std::vector<char> request;
  std::chrono::steady_clock::time_point due;
};
std::mutex unanswered_mutex;
std::map<std::uint32_t, Unanswered> unanswered;

template <class Function>
Function* next(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path in_folder(const std::string& name) {
  return std::filesystem::path(variable("UMAD_SHIM_FOLDER")) / name;
}

std::filesystem::path answer_file(std::uint64_t number) {
  return in_folder("answer-" + std::to_string(number));
}

umad_sa_packet& packet_in(void* umad) { return *static_cast<umad_sa_packet*>(umad_get_mad(umad)); }

int plain_send(int port, int agent, void* umad, int length, int timeout_ms = 0, int retries = 0) {
  static const auto send = next(umad_send, "umad_send");
  return send(port, agent, umad, length, timeout_ms, retries);
}

bool is_smp(const umad_hdr& header) {
  return header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE ||
         header.mgmt_class == UMAD_CLASS_SUBN_LID_ROUTED;
}

bool is_response(const umad_hdr& header) { return (header.method & UMAD_METHOD_RESP_MASK) != 0; }

std::uint32_t number_of(const umad_hdr& header) {
  return static_cast<std::uint32_t>(be64toh(header.tid));
}

void await_answer(int port, int agent, void* umad, int length) {
  const auto* const bytes = static_cast<const char*>(umad);
  const std::scoped_lock lock(unanswered_mutex);
  unanswered[number_of(packet_in(umad).mad_hdr)] = {
      port,
      agent,
      {bytes, bytes + umad_size() + length},
      std::chrono::steady_clock::now() + repeat_interval};
}

/// Returns the agent of a trap that it has put in `umad` as timed out, or else -ETIMEDOUT. No trap
/// is ever answered, since ibsim drops the answers.
int chase_unanswered(void* umad, int& length) {
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(unanswered_mutex);
  for (auto& [number, sent] : unanswered) {
    if (sent.due > now) {
      continue;
    }
    const auto size = static_cast<int>(sent.request.size() - umad_size());
    if (packet_in(sent.request.data()).mad_hdr.method == UMAD_METHOD_TRAP) {
      std::memcpy(umad, sent.request.data(), sent.request.size());
      static_cast<ib_user_mad_t*>(umad)->status = ETIMEDOUT;
      length = size;
      return sent.agent;
    }
    sent.due = now + repeat_interval;
    plain_send(sent.port, sent.agent, sent.request.data(), size);
  }
  return -ETIMEDOUT;
}

/// Only OpenSM waits without a limit, and only it needs its requests chased.
int receive_and_chase(int port, void* umad, int& length, int timeout_ms) {
  static const auto receive = next(umad_recv, "umad_recv");
  constexpr int slice_ms = 100;
  int agent = 0;
  do {
    agent = receive(port, umad, &length, timeout_ms < 0 ? slice_ms : timeout_ms);
    agent = timeout_ms < 0 && agent == -ETIMEDOUT ? chase_unanswered(umad, length) : agent;
  } while (timeout_ms < 0 && agent == -ETIMEDOUT);
  const umad_hdr& header = packet_in(umad).mad_hdr;
  if (agent >= 0 && is_smp(header) && (is_response(header) || umad_status(umad) != 0)) {
    const std::scoped_lock lock(unanswered_mutex);
    unanswered.erase(number_of(header));
  }
  return agent;
}

bool take_reports(int port) {
  const auto lock_file = in_folder("reports-" + variable("SIM_HOST"));
  const int lock = ::open(lock_file.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  if (::flock(lock, LOCK_EX | LOCK_NB) != 0) {
    ::close(lock);
    return false;
  }
  pose = {.port = port, .lock = lock};
  umad_port_t attributes{};
  std::array<char, 256> issm{};
  if (variable("UMAD_SHIM_DEAF").empty() && umad_get_port(nullptr, 0, &attributes) == 0 &&
      umad_get_issm_path(nullptr, 0, issm.data(), issm.size()) == 0) {
    pose.guid = attributes.port_guid;
    umad_release_port(&attributes);
    umad_register(port, UMAD_CLASS_SUBN_LID_ROUTED, 1, 0, nullptr);
    umad_register(port, UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, 0, nullptr);
    // By name, since the header would make it open64, which libumad2sim does not replace.
    pose.issm = next(::open, "open")(issm.data(), O_RDWR);
  }
  return true;
}

/// OpenSM's sweep waits for this.
bool answer_as_inactive_manager(int port, int agent, void* umad) {
  const umad_hdr& header = packet_in(umad).mad_hdr;
  if (port != pose.port || !is_smp(header) || is_response(header)) {
    return false;
  }
  const bool directed = header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE;
  auto& smp = *static_cast<umad_smp*>(umad_get_mad(umad));
  smp.method = UMAD_METHOD_GET_RESP;
  smp.status = htobe16(directed ? UMAD_SMP_DIRECTION : 0);
  // An SMInfo: the GUID, OpenSM's default key, and zero for the priority and the state.
  const std::array<__be64, UMAD_LEN_SMP_DATA / 8> info{pose.guid, htobe64(1)};
  std::memcpy(static_cast<void*>(smp.data), info.data(), sizeof info);
  plain_send(port, agent, umad, whole_mad);
  return true;
}

bool is_for_well_known_sa(const ib_mad_addr_t& address) {
  return be64toh(address.ib_gid.global.subnet_prefix) == 0xfe80'0000'0000'0000 &&
         be64toh(address.ib_gid.global.interface_id) == 0x0200'0000'0000'0002;
}

/// This is what `sa_enhanced_trust_model` does, which only NVIDIA's OpenSM has.
bool is_untrusted_table(const umad_sa_packet& packet) {
  constexpr std::uint64_t by_dgid = 1U << 2U;
  return packet.mad_hdr.method == UMAD_SA_METHOD_GET_TABLE &&
         (be16toh(packet.mad_hdr.attr_id) != UMAD_SA_ATTR_PATH_REC ||
          (be64toh(packet.comp_mask) & by_dgid) == 0);
}

void note_request(const umad_sa_packet& packet) {
  std::ofstream(in_folder("requests"), std::ios::app)
      << unsigned{packet.mad_hdr.method} << ' ' << be16toh(packet.mad_hdr.attr_id) << ' '
      << be64toh(packet.comp_mask) << '\n';
}

void read_answer(void* umad) {
  std::uint64_t number = 0;
  std::memcpy(&number, static_cast<void*>(packet_in(umad).data), sizeof number);
  const auto file = answer_file(number);
  const auto size = static_cast<std::streamsize>(std::filesystem::file_size(file));
  waiting.resize(umad_size() + static_cast<std::size_t>(size));
  std::ifstream(file, std::ios::binary).read(&waiting[umad_size()], size);
  std::filesystem::remove(file);
  // The simulator has filled in the sender, and changed the transaction's number.
  std::memcpy(waiting.data(), umad, umad_size() + sizeof(umad_hdr));
}

/// As the kernel does: a buffer that is too short gets the first MAD, and the length to ask for.
int deliver_answer(void* umad, int& length) {
  const auto size = static_cast<int>(waiting.size() - umad_size());
  const bool fits = length >= size;
  std::memcpy(umad, waiting.data(), fits ? waiting.size() : umad_size() + whole_mad);
  length = size;
  if (!fits) {
    errno = ENOSPC;
    return -ENOSPC;
  }
  waiting = std::vector<char>();  // and its memory, which a benchmark would count
  return static_cast<int>(static_cast<ib_user_mad_t*>(umad)->agent_id);
}

}  // namespace

int umad_open_port(const char* ca_name, int portnum) {
  if (!variable("UMAD_SHIM_DENY").empty()) {
    errno = EACCES;
    return -EIO;
  }
  return next(umad_open_port, "umad_open_port")(ca_name, portnum);
}

int umad_close_port(int portid) {
  if (portid == pose.port) {
    ::close(pose.issm);
    ::close(pose.lock);
    pose = {};
  }
  return 0;
}

// NOLINTNEXTLINE(modernize-avoid-c-arrays): as libibumad declares it
int umad_register(int portid, int mgmt_class, int mgmt_version, uint8_t rmpp_version,
                  long method_mask[16 / sizeof(long)]) {
  const bool wants_reports = mgmt_class == UMAD_CLASS_SUBN_ADM && method_mask != nullptr &&
                             (method_mask[0] & (1L << UMAD_METHOD_REPORT)) != 0;
  if (wants_reports && !take_reports(portid)) {
    errno = EINVAL;
    return -EPERM;
  }
  return next(umad_register, "umad_register")(portid, mgmt_class, mgmt_version, rmpp_version,
                                              method_mask);
}

int umad_send(int portid, int agentid, void* umad, int length, int timeout_ms, int retries) {
  const umad_hdr& header = packet_in(umad).mad_hdr;
  if (header.mgmt_class == UMAD_CLASS_SUBN_ADM && !is_response(header)) {
    const ib_mad_addr_t& address = *umad_get_mad_addr(umad);
    const bool needs_grh = !variable("UMAD_SHIM_GRH").empty();
    if (needs_grh && address.grh_present == 0) {
      errno = EINVAL;
      return -EIO;
    }
    // Only a manager that serves such ports has the well-known GID.
    if ((address.grh_present != 0 && !(needs_grh && is_for_well_known_sa(address))) ||
        (!variable("UMAD_SHIM_HARDENED").empty() && is_untrusted_table(packet_in(umad)))) {
      return 0;
    }
  }
  if (is_smp(header) && timeout_ms > 0) {
    await_answer(portid, agentid, umad, length);
  }
  if (length <= carried_by_ibsim || header.mgmt_class != UMAD_CLASS_SUBN_ADM ||
      header.method != UMAD_SA_METHOD_GET_TABLE_RESP) {
    return plain_send(portid, agentid, umad, length, timeout_ms, retries);
  }
  static std::atomic<std::uint64_t> last_number = static_cast<std::uint64_t>(::getpid()) << 32U;
  const std::uint64_t number = ++last_number;
  std::ofstream(answer_file(number), std::ios::binary)
      .write(static_cast<const char*>(umad_get_mad(umad)), length);
  std::vector<char> note(umad_size() + whole_mad);
  std::memcpy(note.data(), umad, umad_size() + sa_header);
  packet_in(note.data()).rmpp_hdr.rmpp_type = in_a_file;
  std::memcpy(static_cast<void*>(packet_in(note.data()).data), &number, sizeof number);
  return plain_send(portid, agentid, note.data(), sa_header + sizeof number);
}

int umad_recv(int portid, void* umad, int* length, int timeout_ms) {
  const int room = *length;
  while (waiting.empty()) {
    *length = room;
    const int agent = receive_and_chase(portid, umad, *length, timeout_ms);
    if (agent < 0 || umad_status(umad) != 0) {
      return agent;
    }
    // libumad2sim leaves it uninitialised, and OpenSM tells subscribers apart by it.
    umad_set_pkey(umad, 0);
    if (answer_as_inactive_manager(portid, agent, umad)) {
      continue;
    }
    const umad_sa_packet& packet = packet_in(umad);
    if (packet.mad_hdr.mgmt_class != UMAD_CLASS_SUBN_ADM) {
      return agent;
    }
    if (packet.rmpp_hdr.rmpp_type != in_a_file) {
      if (!is_response(packet.mad_hdr) && packet.mad_hdr.method != UMAD_METHOD_REPORT) {
        note_request(packet);
      }
      return agent;
    }
    read_answer(umad);
  }
  *length = room;
  return deliver_answer(umad, *length);
}
