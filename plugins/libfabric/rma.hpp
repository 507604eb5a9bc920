#pragma once

#include <railyard/node.hpp>

#include "memory_region.hpp"
#include "peers.hpp"

namespace railyard::ofi {

/// Where an RMA operation or an atomic acts.
struct Target {
  fi_addr_t peer = FI_ADDR_UNSPEC;
  std::uint64_t offset = 0;
  std::uint64_t key = 0;
};

/// A read or a write.
struct Transfer {
  Operation operation;
  MutableBytes buffer;
  void* descriptor = nullptr;
  Target target;
  std::uint64_t data = 0;
};

/// An endpoint's reads and writes, and both ends of looking up a key.
///
/// libfabric's keys have 8 bytes and Railyard's 48. So the first use of a key asks its owner for
/// the long one, and the operation says `-FI_EAGAIN` until that has come.
class Rma {
 public:
  Rma(Domain& domain, Node& node, const Worker& worker, Peers& peers, Completions& completions);

  // Only the worker's thread may call these two.
  ssize_t start(const Transfer& transfer);
  /// The result points into the peer's cache, and is valid until the next call or poll.
  static Result<const Key*> key_of(Peer& peer, std::uint64_t key);

  /// Registers the memory with this endpoint's node, unless that has been done.
  Result<const Region*> region_of(const MemoryRegion& memory);
  void on_closed(const MemoryRegion& memory) { regions_.erase(memory.key); }
  /// Takes all memory back, and stops reading the domain's table of regions.
  void close();

 private:
  /// The place of a transfer's local bytes in a region, which it holds until the transfer ends.
  struct Local {
    const Region* region = nullptr;
    std::size_t offset = 0;
    std::unique_ptr<Region> own{};  ///< if it was registered for this transfer alone
  };

  Result<Local> place(const Transfer& transfer);
  Result<Local> bounce(const Transfer& transfer);
  Status finish(const Transfer& transfer, const Local& local, const Status& status);
  void on_key_request(Bytes request, Responder& responder);

  Domain* domain_;
  Node& node_;
  Peers& peers_;
  std::unordered_map<std::uint64_t, Region> regions_;  ///< by key
  Region bounce_buffers_;
  std::vector<std::size_t> free_bounce_buffers_;  ///< their offsets
};

}  // namespace railyard::ofi
