#pragma once

#include "base/codec.hpp"
#include "slowpath/event_loop.hpp"
#include "slowpath/tls.hpp"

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

  /// Adds bytes that go in front of the first message, with no length.
  void add_preamble(Bytes bytes) { output_.insert(output_.end(), bytes.begin(), bytes.end()); }
  /// Drops the message during TLS's handshake.
  void send(Bytes message);
  /// All later bytes go through TLS. `on_secured` gets its secret, and may `set_callbacks`.
  void start_tls(Tls::Role role, std::vector<Digest> keys,
                 Function<void(const Digest&)> on_secured);
  [[nodiscard]] bool secure() const { return tls_ && tls_->established(); }
  void set_callbacks(Callbacks callbacks) { callbacks_ = std::move(callbacks); }
  void set_longest_message(std::size_t size) { longest_message_ = size; }
  /// Sends what the socket takes at once, and then the end of the stream.
  void close();
  /// Closes with a reset.
  void abort();

  [[nodiscard]] const Fd& socket() const { return socket_; }
  /// The errno that ended the channel; 0 if the peer closed it or sent nonsense. A record that
  /// fails its check counts as `EBADMSG`, since anyone on the way could have made it.
  [[nodiscard]] int socket_error() const { return socket_error_; }

 private:
  void on_ready(std::uint32_t events);
  void await_turn();
  void transfer(std::uint32_t events);
  void read();
  void take(Bytes bytes);
  void deliver();
  void flush();
  void write();
  void update_watch();
  void end_for_error(int number);
  void end(const Error& reason);

  EventLoop& loop_;
  Deadline opened_at_;
  Fd socket_;
  std::size_t longest_message_;
  Callbacks callbacks_;
  Buffer input_;
  Buffer output_;
  std::unique_ptr<Tls> tls_;
  Function<void(const Digest&)> on_secured_;
  bool corked_ = false;  ///< so that the answers to one read leave together
  bool awaiting_room_ = false;
  int send_error_ = 0;  ///< the kernel tells it only once, and then reads look like a close
  int socket_error_ = 0;
  Subscription watch_;
  Subscription turn_;  ///< for the next step of TLS's handshake
};

}  // namespace railyard
