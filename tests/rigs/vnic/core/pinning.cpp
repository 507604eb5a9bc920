#include "core/pinning.hpp"

#include <dlfcn.h>
#include <fcntl.h>

#include <infiniband/verbs.h>

#include "core/system.hpp"

namespace vnic {
namespace {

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

Pinned pin(const ib_uverbs_reg_mr& request) {
  check_range(request);
  const auto page = static_cast<std::uint64_t>(getpagesize());
  const bool writable = (request.access_flags & IBV_ACCESS_LOCAL_WRITE) != 0;
  const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  auto* first = reinterpret_cast<void*>(request.start / page * page);
  if (madvise(first, 0, advice) != 0 ||  // before Linux 5.14
      madvise(first, request.start % page + request.length, advice) == 0) {
    return {};
  }
  return {Pinned::Kind::peermem, map_peer(-1, request, EFAULT)};
}

Pinned pin_dma_buf(int fd, const ib_uverbs_reg_mr& request) {
  require(fcntl(fd, F_GETFD) >= 0, EBADF);
  check_range(request);
  return {Pinned::Kind::dma_buf, map_peer(fd, request, EINVAL)};
}

}  // namespace vnic
