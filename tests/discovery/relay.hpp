#pragma once

#include <sys/socket.h>

#include <array>
#include <list>
#include <optional>
#include <string>

#include "base/socket.hpp"
#include "discovery/handshake.hpp"
#include "slowpath/listener.hpp"
#include "support/expect.hpp"

namespace railyard::test {

/// The network between a dialler and a listener, on loopback. It passes on bytes, closes and resets
/// as they come.
class Relay : Immovable {
 public:
  enum class State : std::uint8_t {
    open,
    frozen,     ///< holds everything back until it opens again
    resetting,  ///< resets each connection
    refusing,   ///< and does not listen either
  };

  Relay(EventLoop& loop, const SocketAddress& target) : loop_(loop), target_(target) {
    set(State::open);
  }

  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] unsigned accepted() const { return accepted_; }
  /// All that the dialler has sent on its latest connection.
  [[nodiscard]] const std::string& recording() const { return recording_; }
  /// All that any listener has sent.
  [[nodiscard]] const std::string& answers() const { return answers_; }
  /// Sends bytes of its own on the latest connection.
  void inject(Side to, Bytes bytes) {
    const Pipe& pipe = pipes_.back();
    ::send((to == Side::dialler ? pipe.dialler : pipe.listener).get(), bytes.data(), bytes.size(),
           MSG_NOSIGNAL);
  }

  void set(State state) {
    state_ = state;
    if (state == State::resetting || state == State::refusing) {
      for (Pipe& pipe : pipes_) {
        pipe.reset();
      }
    }
    if (state == State::refusing) {
      listener_.reset();
    } else if (!listener_) {
      listener_.emplace(loop_, must(listen_tcp(address_)),
                        [this](Fd socket) { on_accept(std::move(socket)); });
      address_ = SocketAddress::local_of(listener_->socket());
    }
  }

  /// Resets the dialler's ends, and leaves the listener's open but dead.
  void reset_dialler_only() {
    for (std::list<Pipe>* const pipes : {&pipes_, &dead_}) {
      for (Pipe& pipe : *pipes) {
        reset_on_close(pipe.dialler);
        pipe.dialler.reset();
      }
    }
  }

  /// Closes these ends in order. An end that is left stays open but dead.
  void close_ends(bool diallers, bool listeners) {
    for (Pipe& pipe : pipes_) {
      if (diallers) {
        ::shutdown(pipe.dialler.get(), SHUT_WR);
      }
      if (listeners) {
        ::shutdown(pipe.listener.get(), SHUT_WR);
      }
    }
    dead_.splice(dead_.end(), pipes_);
  }
  /// Sends later connections to another node, as a load balancer may.
  void redirect(const SocketAddress& target) { target_ = target; }

  void step() {
    for (Pipe& pipe : pipes_) {
      if (state_ == State::open && pipe.dialler) {
        recording_ += pipe.carry(pipe.dialler, pipe.listener);
        answers_ += pipe.carry(pipe.listener, pipe.dialler);
      }
    }
  }

 private:
  struct Pipe {
    Fd dialler;
    Fd listener;

    void reset() {
      for (Fd* const end : {&dialler, &listener}) {
        reset_on_close(*end);
        end->reset();
      }
    }
    std::string carry(const Fd& from, const Fd& to) {
      std::array<char, 4096> bytes{};
      const ssize_t count = ::recv(from.get(), bytes.data(), bytes.size(), MSG_PEEK);
      if (count == 0) {
        ::shutdown(to.get(), SHUT_WR);
      } else if (count < 0 && errno != EAGAIN) {
        reset();
      }
      const ssize_t sent =
          count > 0 ? ::send(to.get(), bytes.data(), static_cast<std::size_t>(count), MSG_NOSIGNAL)
                    : 0;
      if (sent <= 0) {
        return {};
      }
      ::recv(from.get(), bytes.data(), static_cast<std::size_t>(sent), 0);
      return {bytes.data(), static_cast<std::size_t>(sent)};
    }
  };

  void on_accept(Fd socket) {
    ++accepted_;
    if (state_ == State::resetting) {
      reset_on_close(socket);
      return;
    }
    recording_.clear();
    set_no_delay(socket);
    pipes_.push_back({std::move(socket), must(connect_tcp(target_))});
  }

  EventLoop& loop_;
  SocketAddress target_;
  /// No connection takes its port from this address, so the port stays free while it refuses.
  SocketAddress address_ = SocketAddress::parse("127.0.0.2").value();
  State state_ = State::open;
  unsigned accepted_ = 0;
  std::string recording_;
  std::string answers_;
  std::list<Pipe> pipes_;
  std::list<Pipe> dead_;
  std::optional<Listener> listener_;
};

}  // namespace railyard::test
