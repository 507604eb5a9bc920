#pragma once

#include <memory>
#include <mutex>
#include <string>

#include <railyard/worker.hpp>

namespace railyard::nixl_plugin {

/// The only handler of an agent. A message's payload is the notification.
inline constexpr HandlerId notification_handler = 0;

/// Whether the error means that the peer has gone, or that another has taken its place.
bool is_disconnect(const Error& error);

/// NIXL has no "try again", so a call that finds the backlog full fails.
Error without_try_again(const Error& error);

/// The session to one run of another agent, or to our own. Any thread may use it.
///
/// A session that is down is dialled again at its next use, since NIXL does not tell a back end
/// when metadata that it holds already is loaded again.
class Peer : public std::enable_shared_from_this<Peer> {
 public:
  Peer(Worker worker, std::string address, std::string greeting)
      : worker_(std::move(worker)), address_(std::move(address)), greeting_(std::move(greeting)) {}

  /// A session that is up, or on its way.
  Result<Session> session();
  /// Nothing reports on a notification later. So once a session has been lost, this fails until
  /// another is up.
  Status notify(std::string_view text);

 private:
  Status dial_if_down();

  const Worker worker_;
  const std::string address_;
  const std::string greeting_;

  std::mutex mutex_;
  Session session_;
  Status loss_;  ///< why the previous session ended, until this one is up
};

}  // namespace railyard::nixl_plugin
