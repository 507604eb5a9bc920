#include "core/pinning.hpp"

#include <dlfcn.h>
#include <ext/stdio_filebuf.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <istream>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include <infiniband/verbs.h>

namespace vnic {
namespace {

constexpr std::uint64_t gpu_page = 64 << 10;
constexpr std::uint64_t huge_page = 2 << 20;

std::uint64_t pages_in(const ib_uverbs_reg_mr& request, std::uint64_t page) {
  return (request.start % page + request.length + page - 1) / page;
}

/// Whether huge pages back all of the range, or will when it is touched.
bool is_in_huge_pages(const ib_uverbs_reg_mr& request) {
  std::uint64_t unchecked = request.start / huge_page * huge_page;
  const std::uint64_t end = unchecked + pages_in(request, huge_page) * huge_page;
  std::uint64_t first = 0;
  std::uint64_t last = 0;
  bool eligible = false;
  __gnu_cxx::stdio_filebuf<char> file(::open("/proc/self/smaps", O_RDONLY | O_CLOEXEC),
                                      std::ios::in);
  std::istream mappings(&file);
  for (std::string line; unchecked < end && std::getline(mappings, line);) {
    if (std::isupper(line[0]) == 0) {
      char dash = 0;
      std::istringstream(line) >> std::hex >> first >> dash >> last;
    } else if (line.starts_with("THPeligible:")) {
      eligible = line.back() == '1';
    } else if (line.starts_with("VmFlags:") && last > unchecked) {  // a mapping's last line
      const auto has = [&](const char* flag) { return line.find(flag) != std::string::npos; };
      if (first > unchecked || (last < end && last % huge_page != 0) ||
          !(has(" ht") || (has(" hg") && eligible))) {
        return false;
      }
      unchecked = last;
    }
  }
  return unchecked >= end;
}

/// Many devices register one long range at about the same time, and reading the mappings for each
/// would cost more than the time that is modelled. So they share an answer.
bool is_in_huge_pages_shared(const ib_uverbs_reg_mr& request) {
  constexpr std::uint64_t long_range = 1 << 30;
  if (request.length < long_range) {
    return is_in_huge_pages(request);
  }
  static std::mutex mutex;
  static std::map<std::pair<std::uint64_t, std::uint64_t>, std::pair<Moment, bool>> answers;
  const std::scoped_lock lock(mutex);
  const Moment now = std::chrono::steady_clock::now();
  std::erase_if(answers, [now](const auto& entry) { return entry.second.first < now; });
  const auto [answer, is_new] = answers.try_emplace({request.start, request.length});
  if (is_new) {
    answer->second = {now + std::chrono::seconds(1), is_in_huge_pages(request)};
  }
  return answer->second.second;
}

bool fault_in(const ib_uverbs_reg_mr& request, std::uint64_t offset, std::uint64_t length) {
  const auto page = static_cast<std::uint64_t>(getpagesize());
  const bool writable = (request.access_flags & IBV_ACCESS_LOCAL_WRITE) != 0;
  const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  const std::uint64_t start = request.start + offset;
  auto* first = reinterpret_cast<void*>(start / page * page);
  // qemu-user ignores that advice, but checks a buffer even before a call that is bound to fail.
  if (syscall(writable ? SYS_read : SYS_write, -1, start, length) < 0 && errno == EFAULT) {
    return false;
  }
  return madvise(first, 0, advice) != 0 ||  // before Linux 5.14
         madvise(first, start % page + length, advice) == 0;
}

void check_range(const ib_uverbs_reg_mr& request) {
  const auto page = static_cast<std::uint64_t>(getpagesize());
  require(request.length > 0 && request.start + request.length > request.start);
  require(request.start % page == request.hca_va % page);
}

/// Fails with `otherwise` unless the program has loaded the stand-in libcuda.
std::unique_ptr<PeerMapping> map_peer(int dma_buf, const ib_uverbs_reg_mr& request, int otherwise) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  require(library != nullptr, otherwise);
  auto* const map =
      reinterpret_cast<decltype(vnic_map_peer_memory)*>(dlsym(library, "vnic_map_peer_memory"));
  dlclose(library);  // the stand-in is never unloaded
  require(map != nullptr, otherwise);
  PeerMapping* mapping = nullptr;
  const int error = map(dma_buf, request.start, request.length, &mapping);
  require(error == 0, error);
  return std::unique_ptr<PeerMapping>(mapping);
}

}  // namespace

Pinned pin(const ib_uverbs_reg_mr& request, const Hardware& hardware) {
  check_range(request);
  if (hardware.touches_pages
          ? fault_in(request, 0, request.length)
          : fault_in(request, 0, 1) && fault_in(request, request.length - 1, 1)) {
    // Reading the mappings is slow, so it is spared where little could be gained.
    const bool huge = request.length >= huge_page &&
                      request.start % huge_page == request.hca_va % huge_page &&
                      is_in_huge_pages_shared(request);
    return {Pinned::Kind::host,
            pages_in(request, huge ? huge_page : static_cast<std::uint64_t>(getpagesize()))};
  }
  return {Pinned::Kind::peermem, pages_in(request, gpu_page), map_peer(-1, request, EFAULT)};
}

Pinned pin_dma_buf(int fd, const ib_uverbs_reg_mr& request) {
  require(fcntl(fd, F_GETFD) >= 0, EBADF);
  check_range(request);
  return {Pinned::Kind::dma_buf, pages_in(request, gpu_page), map_peer(fd, request, EINVAL)};
}

void hand_over(std::uint64_t pages, DeviceState& device, const HostState& host) {
  const Hardware& hardware = device.hardware;
  const std::uint64_t ns =
      std::uint64_t{hardware.mr_time_us} * 1000 + pages * hardware.page_time_ns;
  if (ns == 0) {
    return;
  }
  const Moment now = std::chrono::steady_clock::now();
  Moment free = device.registering_until;
  Moment done;
  do {
    done = std::max(now, free) + std::chrono::nanoseconds(ns);
  } while (!device.registering_until.compare_exchange_weak(free, done));
  const auto busy = std::ranges::count_if(
      std::span(host.devices).first(host.device_count),
      [now](const auto& other) { return other.registering_until.load() > now; });
  raise_to(device.counters.registrations_at_once, static_cast<std::uint64_t>(busy));
  device.counters.registration_ns += ns;
  std::this_thread::sleep_until(done);
}

}  // namespace vnic
