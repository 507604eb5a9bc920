#pragma once

#include <atomic>
#include <utility>

#include "base/immovable.hpp"

namespace railyard {

/// An object that deletes itself with its last reference. Any thread may add and drop them.
class RefCounted : Immovable {
 public:
  virtual ~RefCounted() = default;

  void add_reference() { references_.fetch_add(1, std::memory_order_relaxed); }
  void drop_reference() {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      delete this;
    }
  }

 private:
  std::atomic<int> references_ = 0;
};

/// One reference. `T` need be complete only where the object is reached.
template <class T = RefCounted>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T& object) noexcept : object_(&object) { object_->add_reference(); }
  Ref(const Ref& other) noexcept : object_(other.object_) { object_->add_reference(); }
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr) {
      object_->drop_reference();
    }
  }

  T* operator->() const { return static_cast<T*>(object_); }
  T& operator*() const { return static_cast<T&>(*object_); }

 private:
  RefCounted* object_ = nullptr;
};

}  // namespace railyard
