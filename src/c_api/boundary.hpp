#pragma once

// What every function of the C API does on its way in and out. A bad argument throws, and `guard`
// turns that, like any other exception, into an error code.

#include <algorithm>
#include <cstring>

#include <railyard/railyard.h>
#include <railyard/railyard.hpp>

namespace railyard::c {

/// Makes the error the thread's last, and returns its code.
ry_status record(const Error& error) noexcept;
/// The same for the exception that is being handled.
ry_status record_exception() noexcept;
[[noreturn]] void refuse(const char* complaint);

/// Runs a body that returns a `Result` or nothing.
template <class Body>
ry_status guard(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return RY_OK;
    } else {
      const auto result = body();
      return result ? RY_OK : record(result.error());
    }
  } catch (...) {
    return record_exception();
  }
}

/// For a function that has no error code to return.
template <class Value, class Body>
Value guard_or(Value otherwise, const Body& body) noexcept {
  guard([&] { otherwise = body(); });
  return otherwise;
}

// Arguments.

template <class T>
T* require(T* pointer) {
  if (pointer == nullptr) [[unlikely]] {
    refuse("a handle, text, function or structure is NULL; pass one");
  }
  return pointer;
}

template <class T>
std::span<T> span_of(T* first, std::size_t count) {
  if (first == nullptr && count != 0) [[unlikely]] {
    refuse("a buffer or array is NULL, but its size is not 0; pass its address");
  }
  return {first, count};
}
inline Bytes bytes_at(const void* data, std::size_t size) {
  return span_of(static_cast<const std::byte*>(data), size);
}
inline MutableBytes buffer_at(void* data, std::size_t size) {
  return span_of(static_cast<std::byte*>(data), size);
}
inline std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

inline Deadline deadline_of(ry_deadline deadline) {
  return deadline == 0 ? no_deadline : Deadline(Duration(deadline));
}

/// The C constants have the values of the C++ enumerators, which count from 0.
template <class Enum>
Enum enumerator(int value, Enum last) {
  if (value < 0 || value > static_cast<int>(last)) {
    refuse("a kind, right, level or other constant is unknown; use one of <railyard/railyard.h>");
  }
  return static_cast<Enum>(value);
}

/// Returns the `struct_size` that a caller's structure begins with, if it can be one.
std::size_t size_of_struct(const void* given);
/// Refuses a structure of a later release that uses a field past `known`.
void refuse_unknown_fields(const void* given, std::size_t known);

/// Copies a caller's structure. The fields that its release lacked are zero.
template <class Struct>
Struct read_struct(const Struct* given) {
  if (require(given)->struct_size == sizeof(Struct)) [[likely]] {
    return *given;
  }
  refuse_unknown_fields(given, sizeof(Struct));
  Struct copy{};
  std::memcpy(&copy, given, std::min(size_of_struct(given), sizeof copy));
  return copy;
}

/// Fills in as much as the caller's structure has, and zeroes the fields of later releases.
template <class Struct>
void write_struct(Struct* to, Struct value) {
  const std::size_t size = value.struct_size = size_of_struct(to);
  std::memset(to, 0, size);
  std::memcpy(to, &value, std::min(size, sizeof value));
}

// Handles. Most stand for the address of a C++ object.

template <class C>
struct Counterpart;
template <class C>
using CounterpartOf = Counterpart<std::remove_const_t<C>>::Type;

// clang-format off
template <> struct Counterpart<ry_claim> { using Type = ClaimedMessage; };
template <> struct Counterpart<ry_config> { using Type = Config; };
template <> struct Counterpart<ry_error> { using Type = Error; };
template <> struct Counterpart<ry_lease> { using Type = Lease; };
template <> struct Counterpart<ry_node> { using Type = Node; };
template <> struct Counterpart<ry_page_list> { using Type = PageList; };
template <> struct Counterpart<ry_region> { using Type = Region; };
template <> struct Counterpart<ry_remote_page_list> { using Type = RemotePageList; };
template <> struct Counterpart<ry_responder> { using Type = Responder; };
// These values have the same layout in both languages, so lists of them are not converted.
template <> struct Counterpart<ry_gid> { using Type = Gid; };
template <> struct Counterpart<ry_key> { using Type = Key; };
template <> struct Counterpart<ry_page_run> { using Type = PageRun; };
template <> struct Counterpart<ry_path_record> { using Type = PathRecord; };
template <> struct Counterpart<ry_range> { using Type = Range; };
template <> struct Counterpart<ry_remote_page_run> { using Type = RemotePageRun; };
// clang-format on

template <class C>
auto* pointer_to(C* handle) {
  using Object = std::conditional_t<std::is_const_v<C>, const CounterpartOf<C>, CounterpartOf<C>>;
  return reinterpret_cast<Object*>(handle);
}
template <class C>
auto& object(C* handle) {
  return *pointer_to(require(handle));
}
template <class C>
C* handle_to(CounterpartOf<C>& target) {
  return reinterpret_cast<C*>(&target);
}
inline const ry_error* handle_to(const Error& error) {
  return reinterpret_cast<const ry_error*>(&error);
}

// The handle of a session, worker, queue or payload is instead the one word that the C++ handle
// consists of. So passing one allocates nothing, and its copies are equal.

/// Views such a word as its C++ handle, without counting a reference.
template <class Handle>
class Borrowed {
 public:
  static_assert(sizeof(Handle) == sizeof(void*));

  explicit Borrowed(const void* word) {
    std::memcpy(storage_.data(), static_cast<const void*>(&word), sizeof word);
  }
  Handle* operator->() { return std::launder(reinterpret_cast<Handle*>(storage_.data())); }
  Handle& operator*() { return *operator->(); }

 private:
  alignas(Handle) std::array<std::byte, sizeof(Handle)> storage_;
};

/// An empty session refuses each call by itself.
inline Borrowed<Session> borrow(ry_session* session) { return Borrowed<Session>(session); }
inline Borrowed<Payload> borrow(const ry_payload* payload) { return Borrowed<Payload>(payload); }
inline Borrowed<Worker> borrow(ry_worker* worker) { return Borrowed<Worker>(require(worker)); }
inline Borrowed<CompletionQueue> borrow(ry_queue* queue) {
  return Borrowed<CompletionQueue>(require(queue));
}

template <class C, class Handle>
C* lend(const Handle& handle) {
  void* word = nullptr;
  std::memcpy(static_cast<void*>(&word), static_cast<const void*>(&handle), sizeof word);
  return static_cast<C*>(word);
}
/// Passes the reference on to the caller, who ends it with `drop`.
template <class C, class Handle>
C* give(Handle handle) {
  Borrowed<Handle> kept(nullptr);
  return lend<C>(*std::construct_at(&*kept, std::move(handle)));
}
template <class C>
void drop(C* handle) {
  if (handle != nullptr) {
    std::destroy_at(&*borrow(handle));
  }
}

// Results.

template <class C>
void put(C** to, CounterpartOf<C> value) {
  *to = handle_to<C>(*new CounterpartOf<C>(std::move(value)));
}
inline void put(ry_session** to, Session value) { *to = give<ry_session>(std::move(value)); }
inline void put(ry_payload** to, Payload value) { *to = give<ry_payload>(std::move(value)); }
inline void put(ry_worker** to, Worker value) { *to = give<ry_worker>(std::move(value)); }
inline void put(ry_queue** to, CompletionQueue value) { *to = give<ry_queue>(std::move(value)); }
inline void put(ry_key* to, const Key& value) { std::memcpy(to, &value, sizeof *to); }
inline void put(ry_path_record* to, const PathRecord& value) {
  std::memcpy(to, &value, sizeof *to);
}
/// A count, or the number of an operation.
template <class Number>
  requires std::is_scalar_v<Number>
void put(std::uint64_t* to, Number value) {
  *to = static_cast<std::uint64_t>(value);
}
void put(char** to, std::string_view text);
void put(ry_session_info** to, const SessionInfo& info);
void put(ry_peer_info** to, const PeerInfo& info);
void put(ry_envelope* to, Envelope envelope);

/// Runs a body that returns a value or a `Result` of one, and passes that on if the caller wants
/// it.
template <class To, class Body>
ry_status guard_into(To* to, const Body& body) noexcept {
  return guard([&]() -> Status {
    using Returned = decltype(body());
    std::conditional_t<detail::is_result<Returned>, Returned, Result<Returned>> result = body();
    if (!result) {
      return std::move(result).error();
    }
    if (to != nullptr) {
      put(to, std::move(*result));
    }
    return {};
  });
}

}  // namespace railyard::c
