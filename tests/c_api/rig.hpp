#pragma once

// Two nodes that the test's thread polls, through the C header alone.

#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include <gmock/gmock.h>

#include <railyard/railyard.h>

namespace railyard::test {

inline ry_deadline patience() { return ry_after(60'000'000'000); }

inline void must(ry_status status) {
  if (status != RY_OK) {
    throw std::runtime_error(ry_error_detail(ry_last_error()));
  }
}

/// Owns a handle, and converts to it. A call fills it in through `out`.
template <class T, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { Destroy(handle_); }

  T** out() {
    Destroy(std::exchange(handle_, nullptr));
    return &handle_;
  }
  operator T*() const { return handle_; }
  T* operator->() const { return handle_; }

 private:
  T* handle_ = nullptr;
};

using Text = Owned<char, ry_free>;
using OwnedPayload = Owned<ry_payload, ry_payload_destroy>;
using OwnedRegion = Owned<ry_region, ry_region_destroy>;

/// A zeroed structure that has its size.
template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

inline std::string text_at(const void* data, std::size_t size) {
  return data != nullptr ? std::string(static_cast<const char*>(data), size) : "";
}
inline std::string text_of(const ry_payload* payload) {
  return text_at(ry_payload_data(payload), ry_payload_size(payload));
}

inline testing::AssertionResult refused(ry_status status, const std::string& words,
                                        ry_status code = RY_INVALID_ARGUMENT) {
  const std::string detail = ry_error_detail(ry_last_error());
  if (status == code && ry_error_code(ry_last_error()) == code &&
      detail.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << ry_status_name(status) << ": " << detail;
}

struct End {
  explicit End(const char* net = "tcp0(lo)") {
    Owned<ry_config, ry_config_destroy> config;
    must(ry_config_create(config.out()));
    for (const auto& [name, value] : {std::pair("no-auth", "true"),
                                      {"net", net},
                                      {"peer-timeout", "10m"},
                                      {"log-level", "error"}}) {
      must(ry_config_set(config, name, value));
    }
    must(ry_node_start(config, node.out()));
    must(ry_node_attach(node, RY_LEAVE_UNPINNED, worker.out()));
  }

  Owned<ry_node, ry_node_destroy> node;
  Owned<ry_worker, ry_worker_release> worker;
};

/// A copy of an event, in which only `session` still points to something.
struct Seen : ry_event {
  std::string text;
  std::string detail;
  ry_outcome outcome = RY_OUTCOME_NONE;
  std::uint32_t application_code = 0;
};

enum class Delivery : bool { callback, queue };

/// Events come by the parameter's way, and are first shown to `on_event`.
class CPair : public testing::TestWithParam<Delivery> {
 protected:
  CPair() {
    must(ry_queue_create(0, queue.out()));
    must(ry_batch_create(3, batch.out()));
    const auto handler = to_me<ry_handler>();
    must(ry_worker_on_message(server.worker, 1, &handler));
    must(ry_worker_on_call(server.worker, 1, &handler));
    must(ry_worker_connect(client.worker, ry_node_address(server.node), nullptr, session.out()));
    must(ry_flush_and_wait(session, patience()));
  }

  /// Options, or a handler.
  template <class Struct = ry_options>
  Struct to_me() {
    auto target = sized<Struct>();
    target.context = this;
    if (GetParam() == Delivery::queue) {
      target.queue = queue;
    } else {
      target.callback = note;
    }
    return target;
  }

  static void note(const ry_event* event) {
    auto& self = *static_cast<CPair*>(event->context);
    EXPECT_EQ(event->struct_size, sizeof(ry_event));
    EXPECT_EQ(event->status, ry_error_code(event->error));
    self.seen.push_back({*event, text_at(event->data, event->size), ry_error_detail(event->error),
                         ry_error_outcome(event->error), ry_error_application_code(event->error)});
    if (self.on_event) {
      self.on_event(event);
    }
  }

  void until(const std::function<bool()>& condition) {
    for (const ry_deadline limit = patience(); !condition();) {
      if (ry_after(0) > limit) {
        throw std::runtime_error("timed out");
      }
      if (ry_worker_poll(client.worker) + ry_worker_poll(server.worker) == 0) {
        std::this_thread::yield();
      }
      for (const ry_event* event = ry_queue_take(queue, batch); event != nullptr;
           event = event->next) {
        note(event);
      }
      ry_batch_clear(batch);
    }
  }

  /// Takes the oldest event of a kind.
  Seen await(int kind) {
    const auto find = [&] { return std::ranges::find(seen, kind, &Seen::kind); };
    until([&] { return find() != seen.end(); });
    Seen event = *find();
    seen.erase(find());
    return event;
  }

  void TearDown() override { on_event = {}; }

  std::deque<Seen> seen;
  std::function<void(const ry_event*)> on_event;
  Owned<ry_queue, ry_queue_release> queue;
  Owned<ry_batch, ry_batch_destroy> batch;
  End server;
  End client;
  Owned<ry_session, ry_session_release> session;
};

}  // namespace railyard::test
