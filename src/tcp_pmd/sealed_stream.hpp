#pragma once

#include <sys/types.h>

#include "base/aead.hpp"
#include "base/fd.hpp"
#include "pmd/lane_keys.hpp"
#include "tcp_pmd/stream_buffer.hpp"

namespace railyard::tcp {

/// Carries an encrypted lane's bytes in sealed records, between the lane and its socket. A record
/// is opened in a buffer here, so no byte goes further before it has passed its check. It holds a
/// block only while it has bytes to keep.
class SealedStream : Immovable {
 public:
  /// The most that it adds to a backlog of less than a block.
  static constexpr std::size_t most_overhead = 3 * Aead::max_text_size;

  explicit SealedStream(const pmd::LaneKeys& keys) : sealer_(keys.send), opener_(keys.receive) {}

  /// Seals all of `parts`, and sends what the socket takes. Returns as `::send` does, but for the
  /// sealed bytes, and fails with `EAGAIN` also if there are none.
  ssize_t send(const Fd& socket, BlockPool& pool, std::initializer_list<Bytes> parts);
  /// Seals all of `parts`, and adds them to `unsent`.
  void hold(BlockPool& pool, std::initializer_list<Bytes> parts);
  [[nodiscard]] std::size_t unsent() const { return output_.size(); }

  /// Returns as `::recv` does. It fails with `EBADMSG` from the first bad record on.
  ssize_t receive(const Fd& socket, BlockPool& pool, MutableBytes into);
  /// Whether `receive` has something to do that the socket will not announce.
  [[nodiscard]] bool has_input() const { return text_left_ != 0 || has_record(); }
  /// Whether a record has failed its check, or the connection has ended in the middle of one.
  [[nodiscard]] bool has_rejected() const { return state_ != State::sound; }

  /// A record that was shortened on the way, or whose size was raised, fails only once enough bytes
  /// have followed it. So a silent lane sends padding, and asks for some. This adds it to `unsent`,
  /// once for each silence.
  void request_padding(BlockPool& pool);

 private:
  enum class State : std::uint8_t { sound, bad_record, cut_short };

  void seal(BlockPool& pool, SealedKind kind, Bytes text);
  /// Seals a record's worth of `text`, and returns the rest.
  Bytes seal_front(BlockPool& pool, Bytes text);
  void pad(BlockPool& pool, SealedKind kind);

  /// Whether the next record is whole, or cannot be good.
  [[nodiscard]] bool has_record() const;
  void open_record(BlockPool& pool);
  ssize_t read_socket(const Fd& socket, BlockPool& pool);
  /// Moves the text of the records that have arrived, and says how much.
  std::size_t take_text(BlockPool& pool, MutableBytes into);

  Aead sealer_;
  std::uint64_t records_sealed_ = 0;
  StreamBuffer output_;
  bool awaits_padding_ = false;

  Aead opener_;
  std::uint64_t records_opened_ = 0;
  StreamBuffer input_;
  std::size_t text_left_ = 0;  ///< `input_` begins with this much checked text, and its tag.
  State state_ = State::sound;
};

}  // namespace railyard::tcp
