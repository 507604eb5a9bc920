#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include <railyard/types.hpp>

#include "base/immovable.hpp"

namespace railyard::efa {

/// Keeps a queue pair's number reserved for as long as it lives.
using Reservation = std::shared_ptr<const void>;

/// The numbers at which a peer may still aim RDMA. Any queue pair of the protection domain that got
/// one would serve that peer, unless the device checks qkeys on RDMA, which nothing promises. Any
/// thread may use it.
class ReservedNumbers : Immovable {
 public:
  Reservation reserve(std::uint32_t number);
  [[nodiscard]] bool contains(std::uint32_t number);

 private:
  struct Entry {
    std::atomic<unsigned> holders = 0;
    std::atomic<Deadline> free_at{};
  };

  std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<Entry>> entries_;
};

}  // namespace railyard::efa
