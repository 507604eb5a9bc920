#pragma once

#include <optional>

#include "base/list.hpp"
#include "base/socket.hpp"
#include "pmd/lane.hpp"
#include "tcp_pmd/stream_buffer.hpp"

namespace railyard::tcp {

class Port;

// The tags of a port's lists.
struct Due;
struct Active;

/// One connection whose handshake is over. It holds a block only while it has bytes to keep.
class Lane final : public pmd::Lane, public ListHook<Due>, public ListHook<Active> {
 public:
  explicit Lane(Fd socket);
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

  void end_claim(std::size_t frame_size, std::size_t tail_size);
  /// Says how many bytes the socket took.
  std::size_t send_buffered();
  std::size_t count_sent(ssize_t result);
  void after_send();

  /// One turn: at most one send, one read into the buffer, and `frames_per_turn` frames.
  std::size_t serve();
  std::size_t read_socket(MutableBytes into);
  bool fill_input();
  bool offer_tail();
  bool deliver_frame();

  /// Closes the lane, unless it is closing already.
  void end(Error reason);
  void end_for_bad_prefix(Prefix prefix);
  /// `number` is an errno, or 0 at the end of the stream.
  void end_for_lost_connection(int number);
  void stop_sending(int number);
  void watch(int operation);

  Fd socket_;
  SocketAddress peer_;
  Port* port_ = nullptr;
  pmd::LaneUser* user_ = nullptr;
  std::optional<Error> ending_;
  Deadline active_at_{};

  StreamBuffer output_;
  bool claimed_ = false;
  bool blocked_ = false;   ///< the socket is full, and epoll watches it for room
  bool writable_ = false;  ///< epoll has reported room
  int send_error_ = 0;

  StreamBuffer input_;
  std::size_t read_size_ = kib;
  std::size_t tail_left_ = 0;   ///< what the user has yet to take
  std::size_t unwanted_ = 0;    ///< what follows that and is dropped: padding, or a skipped tail
  bool more_buffered_ = false;  ///< `input_` may hold a whole frame
};

}  // namespace railyard::tcp
