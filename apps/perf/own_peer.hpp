#pragma once

#include <sys/types.h>

#include <string>

#include <railyard/config.hpp>

#include "base/fd.hpp"
#include "base/immovable.hpp"

namespace railyard::perf {

/// The second process of a test that names no peer. It ends with this object, or with this process.
class OwnPeer : Immovable {
 public:
  OwnPeer() = default;
  ~OwnPeer();

  /// Returns the address of a new node with these settings. It forks, so call it before any thread
  /// has been started.
  Result<std::string> start(const Config& config);

 private:
  pid_t child_ = -1;
  Fd socket_;
};

}  // namespace railyard::perf
