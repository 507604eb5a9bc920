#pragma once

#include <set>
#include <string>

#include <railyard/function.hpp>

#include "base/immovable.hpp"

namespace railyard {

/// While it lives, the precondition that this thread asks can learn where its operation's buffers
/// lie. That is no argument, so that it also reaches a precondition which another one calls.
class Asking : Immovable {
 public:
  /// Names such as `cuda:0`.
  using Devices = std::set<std::string>;

  explicit Asking(Function<Devices()> find)
      : find_(std::move(find)), outer_(std::exchange(current, this)) {}
  ~Asking() { current = outer_; }

  /// Empty if all the buffers are the host's, or if no worker is asking.
  static Devices devices() { return current != nullptr ? current->find_() : Devices(); }

 private:
  static thread_local inline const Asking* current = nullptr;

  Function<Devices()> find_;
  const Asking* outer_;
};

}  // namespace railyard
