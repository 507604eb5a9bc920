#pragma once

#include "base/codec.hpp"
#include "slowpath/event_loop.hpp"

namespace railyard {

/// Messages over a stream socket, each after its 32-bit length. The loop's thread owns it. Its
/// callbacks may close it, but not destroy it.
class Channel : Immovable {
 public:
  struct Callbacks {
    Function<void(Bytes)> on_message;
    /// The socket failed or the peer closed it. Not called after `close` or `abort`.
    Function<void(const Error&)> on_end;
  };

  /// The socket may still be connecting. A message longer than `longest_message` ends the channel.
  Channel(EventLoop& loop, Fd socket, std::size_t longest_message, Callbacks callbacks);
  ~Channel() { close(); }

  /// Sends bytes that go before the first message, with no length.
  void send_preamble(Bytes bytes);
  void send(Bytes message);
  void set_longest_message(std::size_t size) { longest_message_ = size; }
  /// Sends what the socket takes at once, and then the end of the stream.
  void close();
  /// Closes with a reset.
  void abort();

  [[nodiscard]] const Fd& socket() const { return socket_; }
  /// The errno that ended the channel; 0 if the peer closed it or sent nonsense.
  [[nodiscard]] int socket_error() const { return socket_error_; }

 private:
  void on_ready(std::uint32_t events);
  void read();
  void write();
  void end_for_error(int number);
  void end(const Error& reason);

  Fd socket_;
  std::size_t longest_message_;
  Callbacks callbacks_;
  Buffer input_;
  Buffer output_;
  bool awaiting_room_ = false;
  int send_error_ = 0;  ///< the kernel tells it only once, and then reads look like a close
  int socket_error_ = 0;
  Subscription watch_;
};

}  // namespace railyard
