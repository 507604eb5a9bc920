#pragma once

// What joins the provider's classes to libfabric's handles and tables of functions.

#include <atomic>
#include <functional>
#include <type_traits>
#include <utility>

#include <rdma/fabric.h>

#include "errors.hpp"

namespace railyard::ofi {

/// Converts to any entry of a table. libfabric calls most entries without testing them for null.
inline constexpr auto unsupported = []<class... Arguments>(Arguments... /*unused*/) {
  return -FI_ENOSYS;
};

/// A table of libfabric's, with its size and whatever `fill` sets. Newer headers have more entries.
template <class Table>
constexpr Table table_of(const auto& fill) {
  Table table{};
  table.size = sizeof table;
  fill(table);
  return table;
}

/// The base of the class `Self`, whose objects the application knows by a `Handle`, such as
/// `fid_cq`. `fi_close` deletes one, unless a `Use` of it is left.
template <class Self, class Handle>
class Object {
 public:
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  /// Takes a pointer to the handle, or to the `fid` with which that begins.
  static Self& of(void* handle) {
    static_assert(std::is_standard_layout_v<Object>);
    return static_cast<Self&>(*static_cast<Object*>(handle));
  }
  /// The entry of a table that calls `Method` on the object of its first argument. Assigning it to
  /// the entry deduces the other parameters.
  template <auto Method, class Return, class First, class... Arguments>
  static Return thunk(First* handle, Arguments... arguments) noexcept {
    return guarded([&]() -> Return { return std::invoke(Method, of(handle), arguments...); });
  }

  Handle* handle() { return &handle_; }

 private:
  friend Self;
  template <class>
  friend class Use;

  Object(std::size_t fid_class, void* context) {
    static constinit auto table = table_of<fi_ops>([](fi_ops& ops) {
      ops.close = [](fid* self) {
        if (of(self).users_ != 0) {
          return -FI_EBUSY;
        }
        delete &of(self);
        return 0;
      };
      if constexpr (requires { &Self::bind; }) {
        ops.bind = thunk<&Self::bind>;
        ops.control = thunk<&Self::control>;
      } else {
        ops.bind = unsupported;
        ops.control = unsupported;
      }
      ops.ops_open = unsupported;
    });
    handle_.fid = {fid_class, context, &table};
  }
  ~Object() = default;

  Handle handle_{};
  std::atomic<unsigned> users_ = 0;
};

/// A pointer to an `Object`, which keeps that from being closed.
template <class Target>
class Use {
 public:
  Use() = default;
  explicit Use(Target& target) : target_(&target) { ++target.users_; }
  Use(const Use&) = delete;
  Use& operator=(Use other) noexcept {
    std::swap(target_, other.target_);
    return *this;
  }
  ~Use() {
    if (target_ != nullptr) {
      --target_->users_;
    }
  }

  explicit operator bool() const { return target_ != nullptr; }
  Target& operator*() const { return *target_; }
  Target* operator->() const { return target_; }

 private:
  Target* target_ = nullptr;
};

}  // namespace railyard::ofi
