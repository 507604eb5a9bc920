#pragma once

#include "c_api/events.hpp"

namespace railyard::c {

/// A caller's `ry_options`, as the C++ options of one kind of operation.
class GivenOptions {
 public:
  /// What an operation may take beside a callback or a queue.
  enum Part : std::uint8_t { deadline = 1, on_host = 2, precondition = 4, notify = 8 };
  static constexpr unsigned of_a_send = deadline | on_host | precondition;

  GivenOptions(const ry_options* given, unsigned allowed_parts);

  /// Starts an operation with the C++ callback of its kind, unless the queue has no room.
  template <class Handler, class Start>
  auto start(const Start& start_with) const -> decltype(start_with(Handler())) {
    if (given_.queue == nullptr) {
      return start_with(given_.callback != nullptr
                            ? Handler(Callback{given_.callback, given_.context})
                            : Handler());
    }
    auto slot = borrow(given_.queue)->reserve(queue_context(given_.context));
    if (!slot) {
      return slot.error();
    }
    return start_with(Handler(std::move(*slot)));
  }

  [[nodiscard]] Deadline limit() const { return deadline_of(given_.deadline); }
  [[nodiscard]] Options for_send(Completion on_done) const;
  [[nodiscard]] CallOptions for_call() const;
  [[nodiscard]] TransferOptions for_transfer(Completion on_done) const;
  [[nodiscard]] ReceiveOptions for_receive() const { return {limit(), is_on_host()}; }

 private:
  [[nodiscard]] bool is_on_host() const { return (given_.flags & RY_ON_HOST) != 0; }
  [[nodiscard]] Precondition make_precondition() const;

  ry_options given_;
};

/// Starts an operation that takes `Options`.
template <class Start>
ry_status send_with(const ry_options* options, std::uint64_t* operation, const Start& start) {
  return guard_into(operation, [&] {
    const GivenOptions given(options, GivenOptions::of_a_send);
    return given.start<Completion>(
        [&](Completion on_done) { return start(given.for_send(std::move(on_done))); });
  });
}

inline Notification notification_of(const ry_message& message) {
  return {message.handler, bytes_at(message.data, message.size)};
}

}  // namespace railyard::c
