#pragma once

#include <csignal>

#include "base/immovable.hpp"

namespace railyard {

/// Threads started in its scope never take asynchronous signals, which so go to the application's.
class SignalsBlocked : Immovable {
 public:
  SignalsBlocked();
  ~SignalsBlocked();

 private:
  sigset_t before_{};
};

}  // namespace railyard
