#pragma once

// How an XRC lane is connected, as a pure state machine. XRC carries one direction, so the acceptor
// connects back. Each side therefore makes one request and accepts one.

#include <array>
#include <cstdint>

namespace railyard::ib::xrc {

enum class Role : std::uint8_t { connector, acceptor };

enum class State : std::uint8_t {
  unconnected,
  original_connecting,
  original_connected,
  reciprocal_connecting,
  connected,
  error,
};

enum class Event : std::uint8_t {
  go,         ///< this side may make its request
  answered,   ///< this side's request has been accepted
  requested,  ///< the peer's request has come
  confirmed,  ///< this side's acceptance of that is complete
  failed,     ///< a refusal, an error, a timeout, or the caller giving up
};

enum class Action : std::uint8_t {
  none,
  request,
  accept,
  hold,    ///< keep the peer's request, and raise it again in the next state
  refuse,  ///< refuse the peer's request
  resume,  ///< raise what was waiting for this state: a held request, or `go`
  deliver,
  roll_back,
};

struct Step {
  State next;
  Action action;

  bool operator==(const Step&) const = default;
};

constexpr Step step(Role role, State state, Event event) {
  struct Rule {
    Role role;
    State state;
    Event event;
    Step step;
  };
  using enum Role;
  using enum State;
  using enum Event;
  using enum Action;
  constexpr auto rules = std::to_array<Rule>({
      {connector, unconnected, go, {original_connecting, request}},
      // The peer's request has overtaken its answer, or that was lost and will be repeated.
      {connector, original_connecting, requested, {original_connecting, hold}},
      {connector, original_connecting, answered, {original_connected, resume}},
      {connector, original_connected, requested, {reciprocal_connecting, accept}},
      {connector, reciprocal_connecting, confirmed, {connected, deliver}},

      {acceptor, unconnected, requested, {original_connecting, accept}},
      {acceptor, original_connecting, confirmed, {original_connected, resume}},
      {acceptor, original_connected, go, {reciprocal_connecting, request}},
      {acceptor, reciprocal_connecting, answered, {connected, deliver}},
  });
  for (const Rule& rule : rules) {
    if (rule.role == role && rule.state == state && rule.event == event) {
      return rule.step;
    }
  }
  if (event == requested) {
    return {state, refuse};
  }
  // Any other event is out of turn, which only a fault can make it.
  return state == connected || state == error ? Step{state, none} : Step{error, roll_back};
}

}  // namespace railyard::ib::xrc
