#pragma once

namespace railyard {

/// The base of objects that others point to.
struct Immovable {
  Immovable() = default;
  ~Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable(Immovable&&) = delete;
  Immovable& operator=(const Immovable&) = delete;
  Immovable& operator=(Immovable&&) = delete;
};

}  // namespace railyard
