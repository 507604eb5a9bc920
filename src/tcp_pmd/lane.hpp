#pragma once

#include <optional>

#include "base/list.hpp"
#include "base/socket.hpp"
#include "pmd/lane.hpp"
#include "pmd/tails.hpp"
#include "tcp_pmd/sealed_stream.hpp"
#include "tcp_pmd/stream_buffer.hpp"

namespace railyard::tcp {

class Port;

// The tags of a port's lists.
struct Scheduled;
struct Active;
struct BusyPolled;

/// One connection whose handshake is over. Unless its port busy-polls it, it holds a block only
/// while it has bytes to keep.
class Lane final : public pmd::Lane,
                   public pmd::Tails,
                   public ListHook<Scheduled>,
                   public ListHook<Active>,
                   public ListHook<BusyPolled> {
 public:
  Lane(Fd socket, const std::optional<pmd::LaneKeys>& keys);
  ~Lane() override;

  std::byte* make_room(std::size_t size) override;
  void commit(std::size_t size, pmd::Flush flush) override;
  void flush() override;
  void commit_with_tail(std::size_t size, Bytes tail) override;
  std::size_t receive_tail(MutableBytes into) override;
  void skip_tail() override;
  bool is_cut() override;
  void close() override;

 private:
  friend class Port;

  [[nodiscard]] bool is_busy_polled() const { return ListHook<BusyPolled>::linked(); }
  [[nodiscard]] bool can_send() const { return !blocked_ && !close_reason_; }
  [[nodiscard]] std::size_t backlog() const {
    return output_.size() + (sealed_ ? sealed_->unsent() : 0);
  }
  /// Appends the record's prefix and frame to the output.
  void end_claim(std::size_t frame_size, std::size_t tail_size);
  /// Keeps a tail for the next send.
  void hold_tail(Bytes tail, Bytes padding);
  /// Says how many bytes the socket took.
  std::size_t send_buffered();
  /// The same on an encrypted lane. All of the output is sealed, and then a tail and its padding.
  std::size_t send_sealed(Bytes tail = {}, Bytes padding = {});
  /// Turns the result of a send into a count of bytes, and handles its error.
  std::size_t count_sent(ssize_t result);
  void update_blocked();
  /// Readies the room for the next frame if the lane is busy-polled, and otherwise gives an empty
  /// block back. It must not be called while the user builds a frame.
  void settle_output();

  /// One turn: at most two sends, one read into the buffer, and `frames_per_turn` frames.
  std::size_t serve();
  std::size_t read_socket(MutableBytes into);
  ssize_t receive_sealed(MutableBytes into);
  bool fill_input();
  /// Lets the user take more of the current tail, and says whether it took any.
  bool offer_tail();
  bool deliver_frame();

  /// Closes the lane, unless it is closing already.
  void close_with(Error reason);
  void close_for_bad_prefix(Prefix prefix);
  void close_for_bad_record();
  /// `number` is an errno, or 0 at the end of the stream.
  void close_for_lost_connection(int number);
  void stop_sending(int number);
  void update_epoll(int operation);

  Fd socket_;
  std::unique_ptr<SealedStream> sealed_;  ///< It is null if the lane is in the clear.
  SocketAddress peer_;
  Port* port_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  std::optional<Error> close_reason_;
  Deadline active_at_{};
  unsigned busy_polls_ = 0;  ///< The polls with traffic since it last became active.

  StreamBuffer output_;
  bool claimed_ = false;     ///< `make_room` has given out room that has not been committed.
  bool blocked_ = false;     ///< The socket is full, and epoll watches it for room.
  bool writable_ = false;    ///< Epoll has reported room.
  bool after_tail_ = false;  ///< A tail has been committed since the last flush or turn.
  int send_error_ = 0;

  StreamBuffer input_;
  std::size_t read_size_ = kib;
  std::size_t tail_left_ = 0;   ///< The bytes of the current tail that the user has yet to take.
  std::size_t to_discard_ = 0;  ///< The padding or skipped tail that follows those bytes.
  bool more_buffered_ = false;  ///< `input_` may hold a whole frame.
};

}  // namespace railyard::tcp
