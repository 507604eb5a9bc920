#pragma once

#include <list>

#include "stream/context.hpp"

namespace railyard {

class Receiver;

/// A buffer that a peer puts a message into, with the region whose key lets it.
struct Landing {
  Landing(const Receiver& receiver, std::shared_ptr<BlockPool> pool, std::size_t capacity)
      : owner(receiver), block(std::move(pool), capacity) {}

  const Receiver& owner;
  KeptBlock block;
  Region region;
};

/// One worker's landings between two messages. They stay registered, since registering takes a NIC
/// milliseconds. Each serves one session alone, whose peer's NIC can still reach it.
class Landings : Immovable {
 public:
  /// Gives one that has room for `size` and whose block is back, or else a new one.
  Result<std::unique_ptr<Landing>> take(const WorkerContext& worker, const Receiver& owner,
                                        std::size_t size);
  /// The peer must have said that it has finished writing.
  void keep(std::unique_ptr<Landing> landing);
  void drop_all_of(const Receiver& owner);

 private:
  void trim(std::size_t most_spare_bytes);

  std::list<std::unique_ptr<Landing>> kept_;  ///< the newest first
};

}  // namespace railyard
