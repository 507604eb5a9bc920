#include "memory_region.hpp"

#include <mutex>

#include "endpoint.hpp"

namespace railyard::ofi {
namespace {

Rights rights_for(std::uint64_t access) {
  const bool reads = (access & FI_REMOTE_READ) != 0;
  if ((access & FI_REMOTE_WRITE) != 0) {
    return reads ? Rights::read_write : Rights::write;
  }
  return reads ? Rights::read : Rights::none;
}

std::uint64_t new_region_key() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

}  // namespace

int MemoryRegion::open(Domain& domain, const fi_mr_attr* attributes, std::uint64_t flags,
                       fid_mr** result) {
  if ((flags & ~(FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC)) != 0) {
    return -FI_EBADFLAGS;
  }
  if (attributes->iov_count != 1 || attributes->offset != 0 || attributes->auth_key_size != 0) {
    return -FI_EINVAL;
  }
  if (attributes->iface != FI_HMEM_SYSTEM && attributes->iface != FI_HMEM_CUDA) {
    return -FI_ENOSYS;
  }
  const MutableBytes memory(static_cast<std::byte*>(attributes->mr_iov->iov_base),
                            attributes->mr_iov->iov_len);
  std::unique_ptr<MemoryRegion> region(
      new MemoryRegion(domain, memory, rights_for(attributes->access), attributes->context));
  const std::lock_guard lock(domain.progress);
  domain.regions.emplace(region->key, region.get());
  // Memory that only this process uses is registered when it first does, which may be never.
  if (region->rights != Rights::none) {
    for (Endpoint* const endpoint : domain.endpoints) {
      if (const auto registered = endpoint->rma().region_of(*region); !registered) {
        log_info(registered.error().message());
        return -errno_of(registered.error());
      }
    }
  }
  *result = region.release()->handle();
  return 0;
}

int MemoryRegion::open_vector(Domain& domain, const iovec* parts, std::size_t count,
                              std::uint64_t access, std::uint64_t offset,
                              std::uint64_t /*requested_key*/, std::uint64_t flags, fid_mr** result,
                              void* context) {
  fi_mr_attr attributes{};
  attributes.mr_iov = parts;
  attributes.iov_count = count;
  attributes.access = access;
  attributes.offset = offset;
  attributes.context = context;
  return open(domain, &attributes, flags, result);
}

int MemoryRegion::open_buffer(Domain& domain, const void* buffer, std::size_t size,
                              std::uint64_t access, std::uint64_t offset,
                              std::uint64_t requested_key, std::uint64_t flags, fid_mr** result,
                              void* context) {
  const iovec part{const_cast<void*>(buffer), size};
  return open_vector(domain, &part, 1, access, offset, requested_key, flags, result, context);
}

MemoryRegion::MemoryRegion(Domain& domain, MutableBytes memory, Rights remote_rights, void* context)
    : Object(FI_CLASS_MR, context),
      key(new_region_key()),
      bytes(memory),
      rights(remote_rights),
      domain_(domain) {
  handle()->mem_desc = handle();
  handle()->key = key;
}

MemoryRegion::~MemoryRegion() {
  const std::lock_guard lock(domain_->progress);
  domain_->regions.erase(key);
  for (Endpoint* const endpoint : domain_->endpoints) {
    endpoint->rma().on_closed(*this);
  }
}

}  // namespace railyard::ofi
