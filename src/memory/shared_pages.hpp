#pragma once

#include <memory>

#include "base/immovable.hpp"
#include "base/mapping.hpp"

namespace railyard {

/// The zeroed memory of an allocated region, which peers on this host can map.
class SharedPages : Immovable {
 public:
  /// Asks for transparent huge pages. With `from_pool` it first tries the system's reserved ones.
  static Result<std::unique_ptr<SharedPages>> allocate(std::size_t size, bool from_pool);
  SharedPages(Fd file, Mapping mapping, bool from_pool)
      : file_(std::move(file)), mapping_(std::move(mapping)), from_pool_(from_pool) {}
  ~SharedPages();

  [[nodiscard]] int file() const { return file_.get(); }
  [[nodiscard]] const Mapping& mapping() const { return mapping_; }

 private:
  Fd file_;
  Mapping mapping_;
  bool from_pool_;
};

}  // namespace railyard
