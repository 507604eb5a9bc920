#pragma once

#include "files/io_thread.hpp"
#include "files/memory.hpp"
#include "files/packet.hpp"

namespace railyard::files {

/// Where the path of a `Begin` is looked up.
struct Location {
  Root root{};
  Memory* memory = nullptr;  ///< instead, for a memory export
};

/// One end of a copy, with a thread for its disk work. The client's own end is the same as the
/// daemon's, and trusts what it is sent as little.
class CopyEnd : Immovable {
 public:
  using Locate = Function<Result<Location>(const Begin&)>;
  using OnReply = Function<void(Result<Packet>)>;

  explicit CopyEnd(Locate locate) : locate_(std::move(locate)) {}
  /// Blocks until the thread has ended.
  ~CopyEnd() { stop_.request_stop(); }

  /// Calls are carried out in order, and `on_reply` runs on the thread. A failure ends the copy.
  void call(HandlerId handler, Packet request, OnReply on_reply);
  /// Cuts short any scan or wait, and lets go of the files. Does not block.
  void abandon();

 private:
  Result<Packet> answer(HandlerId handler, Bytes packet);
  Result<Packet> serve(HandlerId handler, Bytes request);
  Result<Packet> begin(Bytes request);
  Result<Packet> offer(Bytes request);
  Result<Packet> digest(Bytes request);
  Result<Packet> read(Bytes request);
  Result<Packet> write(Bytes request);
  Result<Packet> finish();
  void close();

  Locate locate_;
  std::stop_source stop_;
  BufferPool buffers_;
  // At most one of the two.
  std::unique_ptr<Source> source_;
  std::unique_ptr<Sink> sink_;
  IoThread io_thread_;
};

}  // namespace railyard::files
