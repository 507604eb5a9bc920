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

  /// For a poll with nothing to do. It takes a few lines of the next frame's room from the reader's
  /// cache, so that another payload like the last need not wait for them.
  void prepare(std::byte* room, const std::byte* room_end) {
    if (to_prepare_ != 0) [[unlikely]] {
      prepare_lines(room, room_end);
    }
  }

  [[nodiscard]] Stores stores_for(std::size_t size) const { return choosers_[size].current(); }

 private:
  /// A timed copy whose reader has yet to say what it cost there.
  struct Sample {
    std::size_t payload_size;
    std::uint64_t write_cost;
  };

  void prepare_lines(std::byte* room, const std::byte* room_end);

  ChoosersBySize<Stores, pmd::long_payload_size, max_timed_size> choosers_;
  std::optional<Sample> sample_;
  std::uint32_t last_size_ = 0;
  std::uint32_t to_prepare_ = 0;  ///< bytes, which may go over the same room several times
};

}  // namespace railyard::shm
