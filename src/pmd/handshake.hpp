#pragma once

// The handshake that makes a lane, on every driver. The connector offers its ticket, and the
// acceptor answers with its own or refuses. A driver carries those messages, and makes the lane.

#include <functional>

#include "pmd/offer.hpp"
#include "slowpath/waiting_list.hpp"

namespace railyard::pmd {

using MadeLane = Result<std::unique_ptr<Lane>>;

/// The retransmitter of carriers that lose messages. It calls `resend` at growing intervals, until
/// `timer` is reset or replaced.
void repeat(EventLoop& loop, Subscription& timer, Duration first_wait,
            const std::function<void()>& resend, unsigned repeats = 0);

class Request;

/// Takes one request to the peer, and makes a lane from the answer. It is destroyed as soon as the
/// request ends, and always before its rail's `Handshakes` has gone.
class Carrier : Immovable {
 public:
  explicit Carrier(Request& request) : request_(request) {}
  virtual ~Carrier() = default;

  /// It must not call `Request::finish`, and returns a failure instead.
  virtual Status start() = 0;
  /// As in `Attempt`.
  [[nodiscard]] virtual bool has_reached_host() const { return false; }

  /// What the peer's messages call the request, for `Handshakes::find`.
  std::optional<std::uint64_t> key;

 protected:
  Request& request_;
};

/// The connecting side of one handshake.
class Request final : public Attempt, public ListHook<> {
 public:
  /// An error that a step returns fails the carrier. One that has called `finish` returns none.
  using Step = std::function<Status()>;

  Request(EventLoop& loop, std::shared_ptr<Port> port, const Route& route, Bytes ticket,
          Function<void(Result<Connection>)> on_done);

  [[nodiscard]] bool has_reached_host() const override;
  [[nodiscard]] EventLoop& loop() const { return loop_; }
  [[nodiscard]] const std::shared_ptr<Port>& port() const { return port_; }
  [[nodiscard]] const Route& route() const { return route_; }
  [[nodiscard]] Bytes ticket() const { return ticket_; }
  /// Why the carrier before this one failed, if there was one.
  [[nodiscard]] const std::optional<Error>& earlier_failure() const { return earlier_failure_; }

  /// Each carrier takes over if the one before has found the peer unreachable. This cannot
  /// fail, and gives a status so that it can end a driver's checks.
  template <class Kind, class... Arguments>
  Status add_carrier(Arguments&&... arguments) {
    carriers_.push_back(std::make_unique<Kind>(*this, std::forward<Arguments>(arguments)...));
    return {};
  }

  // A request waits for one thing at a time, so each of these ends the wait before it.

  void after(Duration wait, Step step);
  void when_readable(const Fd& socket, Step step);
  /// Runs `step` again and again, at growing intervals.
  void repeat(Duration first_wait, Step step);

  /// Takes the lane and the acceptor's ticket, or the failure. It destroys the carrier.
  void finish(MadeLane lane, Bytes ticket = {});

 private:
  friend class Handshakes;

  void run(const Step& step);
  void fail_later(const Status& status);

  EventLoop& loop_;
  std::shared_ptr<Port> port_;
  Route route_;
  Buffer ticket_;
  Function<void(Result<Connection>)> on_done_;
  std::optional<Error> earlier_failure_;
  std::list<std::unique_ptr<Carrier>> carriers_;
  Subscription waiting_;
};

/// One rail's handshakes, in both directions. Destroying it fails the requests that are under way,
/// so declare it after whatever their carriers use. The slow path owns it.
class Handshakes : Immovable {
 public:
  Handshakes(Rail& rail, RailContext& context) : rail_(rail), context_(context) {}
  ~Handshakes();

  [[nodiscard]] const Rail& rail() const { return rail_; }

  /// Implements `Rail::connect`.
  std::unique_ptr<Attempt> connect(std::shared_ptr<Port> port, const Route& route, Bytes ticket,
                                   Function<void(Result<Connection>)> on_done,
                                   const Function<Status(Request&)>& add_carriers);
  /// Answers mostly come in order, so the search is short.
  template <class Kind>
  [[nodiscard]] Kind* find(std::uint64_t key) const {
    for (const Request& request : requests_) {
      if (!request.carriers_.empty() && request.carriers_.front()->key == key) {
        return dynamic_cast<Kind*>(request.carriers_.front().get());
      }
    }
    return nullptr;
  }

  /// Admits a peer, and gives the node the lane that `answer` makes as it sends this side's offer.
  /// The driver sends an error back as its refusal.
  Status accept(Bytes ticket, const Function<MadeLane(const Admission&)>& answer);
  /// The first half of `accept`, for a lane that takes further messages to make.
  Result<Admission> admit(Bytes ticket);
  /// A ticket is good only once. So if a carrier fails after `admit`, the admission is kept for a
  /// while, and `admit` gives it to the request that comes by the next.
  void keep(Bytes ticket, Admission admission);

 private:
  Rail& rail_;
  RailContext& context_;
  List<Request> requests_;
  WaitingList<std::string, Admission> kept_{context_.loop, context_.connect_timeout};
};

}  // namespace railyard::pmd
