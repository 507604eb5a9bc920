#pragma once

#include <railyard/memory.hpp>

#include "domain.hpp"

namespace railyard::ofi {

/// Memory that the application has registered. Each endpoint makes a `Region` of it for its node.
class MemoryRegion : public Object<MemoryRegion, fid_mr> {
 public:
  static int open(Domain& domain, const fi_mr_attr* attributes, std::uint64_t flags,
                  fid_mr** result);
  static int open_vector(Domain& domain, const iovec* parts, std::size_t count,
                         std::uint64_t access, std::uint64_t offset, std::uint64_t requested_key,
                         std::uint64_t flags, fid_mr** result, void* context);
  static int open_buffer(Domain& domain, const void* buffer, std::size_t size, std::uint64_t access,
                         std::uint64_t offset, std::uint64_t requested_key, std::uint64_t flags,
                         fid_mr** result, void* context);
  ~MemoryRegion();

  /// No other region of the process ever has it, so what a peer has cached is never another's.
  const std::uint64_t key;
  const MutableBytes bytes;
  const Rights rights;

 private:
  MemoryRegion(Domain& domain, MutableBytes memory, Rights remote_rights, void* context);

  Use<Domain> domain_;
};

}  // namespace railyard::ofi
