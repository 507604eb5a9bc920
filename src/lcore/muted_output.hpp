#pragma once

#include "base/immovable.hpp"

namespace railyard {

/// While it lives, what its thread prints to `stdout` is dropped. Other threads' output goes on,
/// and the descriptor is left alone. There may be only one at a time.
class MutedOutput : Immovable {
 public:
  MutedOutput();
  ~MutedOutput();
};

}  // namespace railyard
