#pragma once

#include "pmd/lane.hpp"
#include "rings/shared_ring.hpp"
#include "shm_pmd/chooser.hpp"

namespace railyard::shm {

/// Cached stores are quicker between cores that share a cache. A core on another die may read from
/// memory several times faster than from this core's cache, and then streaming stores are.
enum class Stores : bool { cached, streaming };

/// Copies long payloads into a ring, with the stores that cost the writer and the reader together
/// the least time. It belongs to the lane's worker.
class PayloadWriter {
 public:
  /// `to` lies in the uncommitted frame at `frame`.
  void write(RingWriter& ring, std::byte* frame, std::byte* to, Bytes payload);

  [[nodiscard]] Stores stores_for(std::size_t size) const { return choosers_[size].current(); }

 private:
  /// A timed copy whose reader has yet to say what it cost there.
  struct Sample {
    std::size_t payload_size;
    std::uint64_t write_cost;
  };

  ChoosersBySize<Stores, pmd::long_payload_size, max_timed_size> choosers_;
  std::optional<Sample> sample_;
};

}  // namespace railyard::shm
