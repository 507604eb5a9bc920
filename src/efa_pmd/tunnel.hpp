#pragma once

#include "base/fd.hpp"
#include "efa_pmd/control_channel.hpp"

namespace railyard::efa {

/// A byte stream over a control channel, which ends in a local socket. Discovery runs over it as it
/// does over TCP. It waits out any cut, so the socket ends only when the peer has closed its own,
/// or has gone. The slow path owns it.
class Tunnel final : public ControlChannel::User {
 public:
  /// `on_over` must destroy the tunnel.
  Tunnel(EventLoop& loop, Function<void(Tunnel&)> on_over)
      : loop_(loop), on_over_(std::move(on_over)) {}
  virtual ~Tunnel();

  /// `on_open` runs once the peer's manager has answered, or failed to.
  void dial(ControlChannels& channels, const ManagerAddress& peer,
            Function<void(Result<Fd>)> on_open);
  Result<Fd> accept(ControlChannel::Ref channel);

 private:
  void on_message(MessageType type, Decoder fields) override;
  void on_idle() override;
  void on_end(const Error& reason) override;

  Result<Fd> open_sockets();
  void on_ready(std::uint32_t events);
  /// Moves one message's worth of bytes from the socket to the channel. Returns what `recv` did.
  ssize_t forward();
  void finish();

  EventLoop& loop_;
  Function<void(Tunnel&)> on_over_;
  Function<void(Result<Fd>)> on_open_;
  ControlChannel::Ref channel_;
  Fd socket_;
  Subscription watch_;
};

}  // namespace railyard::efa
