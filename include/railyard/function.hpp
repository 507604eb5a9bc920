#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace railyard {

template <class Signature>
class Function;

/// A move-only callable. Captures of up to 48 bytes are stored in place, so that giving an
/// operation a callback allocates nothing.
template <class Return, class... Args>
class Function<Return(Args...)> {
 public:
  Function() noexcept {}  // NOLINT(modernize-use-equals-default): `= default` would zero storage_

  template <class Callable, class Stored = std::decay_t<Callable>>
    requires(!std::is_same_v<Stored, Function> && std::is_invocable_r_v<Return, Stored&, Args...>)
  Function(Callable&& callable) {
    if constexpr (sizeof(Stored) <= capacity && alignof(Stored) <= alignof(void*) &&
                  std::is_nothrow_move_constructible_v<Stored>) {
      ::new (storage_.data()) Stored(std::forward<Callable>(callable));
      methods_ = &methods_of<Stored>;
    } else {
      ::new (storage_.data())
          Boxed<Stored>{std::make_unique<Stored>(std::forward<Callable>(callable))};
      methods_ = &methods_of<Boxed<Stored>>;
    }
  }

  Function(Function&& other) noexcept { take(other); }
  Function& operator=(Function&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function() { reset(); }

  explicit operator bool() const noexcept { return methods_ != nullptr; }
  Return operator()(Args... args) const {  // NOLINT(performance-unnecessary-value-param)
    return methods_->call(storage_.data(), std::forward<Args>(args)...);
  }

  void reset() noexcept {
    if (methods_ != nullptr) {
      std::exchange(methods_, nullptr)->destroy(storage_.data());
    }
  }

 private:
  static constexpr std::size_t capacity = 48;

  struct Methods {
    Return (*call)(void* self, Args&&... args);
    void (*relocate)(void* from, void* to) noexcept;
    void (*destroy)(void* self) noexcept;
  };

  template <class Stored>
  struct Boxed {
    std::unique_ptr<Stored> callable;
    Return operator()(Args... args) { return (*callable)(std::forward<Args>(args)...); }
  };

  template <class Stored>
  static constexpr Methods methods_of = {
      [](void* self, Args&&... args) -> Return {
        return (*static_cast<Stored*>(self))(std::forward<Args>(args)...);
      },
      [](void* from, void* to) noexcept {
        ::new (to) Stored(std::move(*static_cast<Stored*>(from)));
        static_cast<Stored*>(from)->~Stored();
      },
      [](void* self) noexcept { static_cast<Stored*>(self)->~Stored(); }};

  void take(Function& other) noexcept {
    methods_ = std::exchange(other.methods_, nullptr);
    if (methods_ != nullptr) {
      methods_->relocate(other.storage_.data(), storage_.data());
    }
  }

  const Methods* methods_ = nullptr;
  alignas(void*) mutable std::array<std::byte, capacity> storage_;
};

}  // namespace railyard
