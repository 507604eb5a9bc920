#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include <railyard/abi.hpp>

namespace railyard {

struct detail::Reference::Target {
  std::shared_ptr<void> object;
  std::atomic<std::size_t> references = 1;
};

/// The one friend of the public types. It makes them, and reaches the state behind them.
struct detail::Access {
  /// Calls a private constructor, as in `make<Message>(session, payload, block)`.
  template <class Public, class... Arguments>
  static Public make(Arguments&&... arguments) {
    return Public(std::forward<Arguments>(arguments)...);
  }

  /// The `SessionCore` of a `Session`, or the `RegionCore` of a `Region`. Null if it is empty.
  template <class Public>
  static auto* core(const Public& handle) {
    return handle.core_;
  }

  /// Points a handle at a core, or at none, and counts no reference.
  template <class Public, class Core>
  static void set_core(Public& handle, Core core) {
    handle.core_ = core;
  }

  /// Makes a `Worker` or a `PathCache`. This allocates, while a copy of the handle does not.
  template <class Public>
  static Public share(std::shared_ptr<void> core) {
    Reference reference;
    reference.target_ = new Reference::Target{std::move(core)};
    return Public(std::move(reference));
  }

  /// Whether such a handle was made with no object, or has been moved from.
  template <class Public>
  static bool is_empty(const Public& handle) {
    return handle.core_.target_ == nullptr;
  }

  /// The object that was given to `share`.
  template <class Core, class Public>
  static Core& shared(const Public& handle) {
    return *static_cast<Core*>(handle.core_.target_->object.get());
  }
};

using detail::Access;

}  // namespace railyard
