#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include <railyard/worker.hpp>

#include "base/immovable.hpp"
#include "files/file.hpp"
#include "files/protocol.hpp"

namespace railyard::files {

/// Copies files to and from one railyardd, several extents at a time. Its calls block, and poll
/// `worker`, which must be the calling thread's. After a failure it is of no further use.
class Client : Immovable {
 public:
  /// Once `interrupted` is set, the call under way fails.
  Client(Worker worker, Session session, const std::atomic<bool>& interrupted);
  /// The peer drops what was not finished.
  ~Client();

  Result<Opened> open(const Open& request);
  // Both finish the source and then the destination.
  Status upload(File& source, Handle destination);
  Status download(Handle source, File& destination);

 private:
  struct Window;

  /// `on_reply` runs only while no call has failed, and so only while its caller is waiting.
  template <class OnReply>
  Status call(HandlerId handler, Bytes request, OnReply on_reply);
  /// Until at most `in_flight` calls are unanswered.
  Status wait(std::size_t in_flight);
  Status poll();
  Status finish(Handle handle);

  Worker worker_;
  Session session_;
  const std::atomic<bool>& interrupted_;
  std::shared_ptr<Window> window_;
};

}  // namespace railyard::files
