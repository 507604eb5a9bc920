#pragma once

#include <concepts>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include <railyard/error.hpp>

namespace railyard {

template <class T>
class Result;

/// What `Result::value` throws if there is none.
class BadResultAccess : public std::exception {
 public:
  explicit BadResultAccess(Error error) noexcept : error_(std::move(error)) {}

  [[nodiscard]] const Error& error() const noexcept { return error_; }
  /// The error's detail, which always ends with a NUL.
  [[nodiscard]] const char* what() const noexcept override {
    return error_.detail().data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
  }

 private:
  Error error_;
};

namespace detail {

template <class T>
inline constexpr bool is_result = false;
template <class T>
inline constexpr bool is_result<Result<T>> = true;

/// Whether a `Result<T>` takes an argument of type `From` for its value.
template <class From, class T, class Plain = std::remove_cvref_t<From>>
concept ValueFor = std::is_same_v<Plain, T> ||
                   (!is_result<Plain> && !std::is_same_v<Plain, Error> &&
                    !std::is_same_v<Plain, std::in_place_t> && std::is_constructible_v<T, From>);

/// The members of a `Result` that do not depend on whether it has a value to store.
template <class Derived>
class ResultBase {
 public:
  [[nodiscard]] bool has_value() const noexcept { return error_.word_ == 0; }
  explicit operator bool() const noexcept { return has_value(); }
  /// Whether the call met back pressure, and consumed nothing.
  [[nodiscard]] bool try_again() const noexcept { return error_.code() == Errc::try_again; }
  [[nodiscard]] bool failed() const noexcept { return !has_value() && !try_again(); }

  // A success has no error to ask for.
  [[nodiscard]] Error& error() & noexcept { return error_; }
  [[nodiscard]] const Error& error() const& noexcept { return error_; }
  [[nodiscard]] Error&& error() && noexcept { return std::move(error_); }
  [[nodiscard]] Error error_or(const Error& otherwise) const noexcept {
    return has_value() ? otherwise : error_;
  }

  /// Gives the result that `next` makes of the value, or else the error.
  auto and_then(auto&& next) & { return chain(self(), next); }
  auto and_then(auto&& next) const& { return chain(self(), next); }
  auto and_then(auto&& next) && { return chain(std::move(self()), next); }
  /// Gives a result that holds what `change` makes of the value, or else the error.
  auto transform(auto&& change) & { return and_then(wrapping(change)); }
  auto transform(auto&& change) const& { return and_then(wrapping(change)); }
  auto transform(auto&& change) && { return std::move(*this).and_then(wrapping(change)); }
  /// Gives the value, or else the result that `recover` makes of the error.
  Derived or_else(auto&& recover) const& { return Derived(self()).or_else(recover); }
  Derived or_else(auto&& recover) && {
    return has_value() ? std::move(self()) : Derived(std::invoke(recover, std::move(error_)));
  }
  /// Gives the value, or else the `Error` that `change` makes of the error.
  Derived transform_error(auto&& change) const& { return or_else(change); }
  Derived transform_error(auto&& change) && { return std::move(*this).or_else(change); }

  void swap(Derived& other) noexcept(std::is_nothrow_move_constructible_v<Derived>) {
    std::swap(self(), other);
  }

 private:
  friend Derived;

  ResultBase() = default;
  explicit ResultBase(Error error) noexcept : error_(std::move(error)) {}

  Derived& self() noexcept { return static_cast<Derived&>(*this); }
  const Derived& self() const noexcept { return static_cast<const Derived&>(*this); }
  void clear_error() noexcept { error_ = Error(); }
  void require_value() const {
    if (!has_value()) {
      throw BadResultAccess(error_);
    }
  }

  template <class Self>
  static auto chain(Self&& result, auto& next) {
    const auto apply = [&] {
      if constexpr (std::is_void_v<typename Derived::value_type>) {
        return std::invoke(next);
      } else {
        return std::invoke(next, *std::forward<Self>(result));
      }
    };
    return result ? apply() : decltype(apply())(result.error());
  }
  template <class Change>
  static auto wrapping(Change& change) {
    return [&change]<class... Value>(Value&&... value) {
      using Changed = std::remove_cvref_t<std::invoke_result_t<Change&, Value...>>;
      if constexpr (std::is_void_v<Changed>) {
        std::invoke(change, std::forward<Value>(value)...);
        return Result<Changed>();
      } else {
        return Result<Changed>(std::in_place, std::invoke(change, std::forward<Value>(value)...));
      }
    };
  }

  Error error_;
};

}  // namespace detail

// A constant such as 0 is no longer one when it is converted or compared in here. And GCC loses
// track of whether there is a value, as it does for `std::optional`.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wsign-conversion"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

/// A value (true), `try_again()` or `failed()`. Its members are those of C++23's
/// `std::expected<T, Error>`, and it is one word larger than the value.
template <class T>
class [[nodiscard]] Result : public detail::ResultBase<Result<T>> {
  using Base = detail::ResultBase<Result>;

 public:
  using value_type = T;
  using error_type = Error;

  Result()
    requires std::is_default_constructible_v<T>
      : value_() {}
  Result(Error error) noexcept : Base(std::move(error)) {
    // Only the `error()` of a success is zero, and there is no value to go with it.
    if (this->has_value()) {
      __builtin_trap();
    }
  }
  template <detail::ValueFor<T> From = T>
  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload): the concept leaves results out
  explicit(!std::is_convertible_v<From, T>) Result(From&& value)
      : value_(std::forward<From>(value)) {}
  template <class... Arguments>
  explicit Result(std::in_place_t /*tag*/, Arguments&&... arguments)
      : value_(std::forward<Arguments>(arguments)...) {}
  template <class From>
    requires(!std::is_same_v<From, T> && std::is_convertible_v<From, T>)
  Result(Result<From> other) : Base(std::move(other).error()) {
    if (this->has_value()) {
      std::construct_at(std::addressof(value_), *std::move(other));  // NOLINT(*-use-after-move)
    }
  }

  Result(const Result& other)
    requires std::is_copy_constructible_v<T>
      : Base(other) {
    if (this->has_value()) {
      std::construct_at(std::addressof(value_), other.value_);
    }
  }
  Result(Result&& other) noexcept(std::is_nothrow_move_constructible_v<T>)
      : Base(std::move(other.error_)) {
    if (this->has_value()) {
      std::construct_at(std::addressof(value_), std::move(other.value_));
    }
  }
  Result& operator=(Result other) noexcept(std::is_nothrow_move_constructible_v<T>) {
    if (other.has_value()) {
      emplace(std::move(other.value_));
    } else {
      fail_with(std::move(other.error_));
    }
    return *this;
  }
  ~Result() {
    if (this->has_value()) {
      value_.~T();
    }
  }

  // These need a success.
  T& operator*() & noexcept { return value_; }
  const T& operator*() const& noexcept { return value_; }
  T&& operator*() && noexcept { return std::move(value_); }
  T* operator->() noexcept { return std::addressof(value_); }
  const T* operator->() const noexcept { return std::addressof(value_); }

  // These throw `BadResultAccess` unless it is a success.
  T& value() & {
    this->require_value();
    return value_;
  }
  const T& value() const& {
    this->require_value();
    return value_;
  }
  T&& value() && { return std::move(value()); }

  template <class From = T>
  [[nodiscard]] T value_or(From&& otherwise) const& {
    return this->has_value() ? value_ : static_cast<T>(std::forward<From>(otherwise));
  }
  template <class From = T>
  [[nodiscard]] T value_or(From&& otherwise) && {
    return this->has_value() ? std::move(value_) : static_cast<T>(std::forward<From>(otherwise));
  }

  template <class... Arguments>
  T& emplace(Arguments&&... arguments) {
    fail_with(Errc::invalid_argument);  // It stays so if the new value's constructor throws.
    std::construct_at(std::addressof(value_), std::forward<Arguments>(arguments)...);
    this->clear_error();
    return value_;
  }

  template <class Other>
    requires(!detail::is_result<Other>)
  bool operator==(const Other& other) const {
    return this->has_value() && value_ == other;
  }

 private:
  void fail_with(Error error) noexcept {
    const bool had_value = this->has_value();
    this->error_ = std::move(error);
    if (had_value) {
      value_.~T();
    }
  }

  union {
    T value_;  // NOLINT(readability-identifier-naming): it is private, though its union's are not
  };
};

#pragma GCC diagnostic pop

/// A success (true), `try_again()` or `failed()`, in one word.
template <>
class [[nodiscard]] Result<void> : public detail::ResultBase<Result<void>> {
 public:
  using value_type = void;
  using error_type = Error;

  Result() noexcept {}  // NOLINT(modernize-use-equals-default): its base's constructor is private
  Result(Error error) noexcept : ResultBase(std::move(error)) {}

  void operator*() const noexcept {}
  /// Throws `BadResultAccess` unless it is a success.
  void value() const { require_value(); }
  void emplace() noexcept { clear_error(); }
};

using Status = Result<void>;

}  // namespace railyard
