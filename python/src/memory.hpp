#pragma once

#include "bindings.hpp"

namespace railyard::python {

/// A region, and the Python object whose memory it is. Every member needs the GIL.
class OwnedRegion {
 public:
  explicit OwnedRegion(Region region, Reference owner = {})
      : region_(std::move(region)), owner_(std::move(owner)) {}
  OwnedRegion(OwnedRegion&&) noexcept = default;
  OwnedRegion& operator=(OwnedRegion&&) = delete;
  ~OwnedRegion() { close(); }

  /// Raises an error if the region is closed.
  [[nodiscard]] const Region& get() const;
  /// Deregisters the memory, and then lets its object go.
  void close();

 private:
  Region region_;
  Reference owner_;
};

inline Key key_of(const nb::bytes& encoded) { return Key::decode(bytes_of(encoded)).value(); }

}  // namespace railyard::python
