// For tools/compare: railyard-perf's work, done by UCX in the fastest of its ways. The sender
// reuses one registered buffer and keeps a window of sends in flight, and the receiver reads every
// cache line of every payload. UCX_TLS chooses the transport, and `tag-` keeps it to tags.
//
//   ucx [tag-]lat|[tag-]stream SECONDS BYTES...

#include <ucp/api/ucp.h>

#include "bench/process_pair.hpp"

namespace railyard::bench {
namespace {

constexpr unsigned am_id = 1;
constexpr ucp_tag_t only_tag = 1;
// As railyard-perf's --depth.
constexpr std::size_t most_in_flight = 32;
constexpr std::size_t most_bytes_in_flight = 128U << 20U;

enum class Api : std::uint8_t { tag, am, am_eager };

/// It ends the process, because an exception must not pass through UCX's callbacks.
void check(ucs_status_t status, const char* what) {
  if (status != UCS_OK) [[unlikely]] {
    std::cerr << what << ": " << ucs_status_string(status) << '\n';
    ::_exit(1);
  }
}

/// Whether a callback will follow. If not, the operation has succeeded.
bool is_pending(ucs_status_ptr_t request, const char* what) {
  if (UCS_PTR_IS_PTR(request)) {
    return true;
  }
  check(UCS_PTR_STATUS(request), what);
  return false;
}

/// A worker with an endpoint to the other process. It lasts as long as the process.
class Connection {
 public:
  Connection(ProcessPair& pair, std::size_t longest, bool streams)
      : outgoing_(map_memory(longest, MAP_PRIVATE)), incoming_(map_memory(longest, MAP_PRIVATE)) {
    open_worker();
    connect(pair);
    send_ = parameters_for(outgoing_);
    send_.cb.send = on_sent;
    if (streams) {
      send_.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
    }
    send_eager_ = send_;
    send_eager_.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    send_eager_.flags = UCP_AM_SEND_FLAG_EAGER;
    receive_tag_ = receive_am_ = parameters_for(incoming_);
    receive_tag_.cb.recv = on_received<const ucp_tag_recv_info_t*>;
    receive_am_.cb.recv_am = on_received<std::size_t>;
  }

  /// Only while nothing is in flight, and up to the constructor's `longest`.
  void set_size(std::size_t size) {
    outgoing_ = {outgoing_.data(), size};
    incoming_ = {incoming_.data(), size};
    window_ = std::clamp<std::size_t>(most_bytes_in_flight / size, 1, most_in_flight);
  }

  void progress() { ucp_worker_progress(worker_); }

  template <Api api>
  void send() {
    while (sends_pending_ >= window_) {
      progress();
    }
    ucs_status_ptr_t request =
        api == Api::tag
            ? ucp_tag_send_nbx(endpoint_, outgoing_.data(), outgoing_.size(), only_tag, &send_)
            : ucp_am_send_nbx(endpoint_, am_id, nullptr, 0, outgoing_.data(), outgoing_.size(),
                              api == Api::am ? &send_ : &send_eager_);
    if (is_pending(request, "send")) {
      ++sends_pending_;
    }
  }

  /// Returns when `count` more messages have been read.
  template <Api api>
  void receive(std::uint64_t count) {
    std::uint64_t posted = expected_;
    for (expected_ += count; received_ < expected_;) {
      if (api == Api::tag && posted < expected_ && posted - received_ < window_) {
        ++posted;
        if (!is_pending(ucp_tag_recv_nbx(worker_, incoming_.data(), incoming_.size(), only_tag,
                                         ~ucp_tag_t{0}, &receive_tag_),
                        "receive")) {
          consume(incoming_);
        }
      } else {
        progress();
      }
    }
  }

 private:
  void open_worker() {
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_TAG | UCP_FEATURE_AM;
    check(ucp_init(&features, nullptr, &context_), "ucp_init");

    ucp_worker_params_t threads{};
    threads.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    threads.thread_mode = UCS_THREAD_MODE_SINGLE;
    check(ucp_worker_create(context_, &threads, &worker_), "ucp_worker_create");

    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG;
    handler.id = am_id;
    handler.cb = on_active_message;
    handler.arg = this;
    check(ucp_worker_set_am_recv_handler(worker_, &handler), "ucp_worker_set_am_recv_handler");
  }

  void connect(ProcessPair& pair) {
    ucp_address_t* ours = nullptr;
    std::size_t length = 0;
    check(ucp_worker_get_address(worker_, &ours, &length), "ucp_worker_get_address");
    const auto theirs = pair.exchange({reinterpret_cast<const std::byte*>(ours), length});
    ucp_worker_release_address(worker_, ours);

    ucp_ep_params_t peer{};
    peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    peer.address = reinterpret_cast<const ucp_address_t*>(theirs.data());
    check(ucp_ep_create(worker_, &peer, &endpoint_), "ucp_ep_create");
  }

  /// Registers the buffer, so that no operation has to.
  ucp_request_param_t parameters_for(std::span<std::byte> buffer) {
    ucp_mem_map_params_t range{};
    range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    range.address = buffer.data();
    range.length = buffer.size();
    ucp_request_param_t parameters{};
    parameters.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMH;
    parameters.user_data = this;
    check(ucp_mem_map(context_, &range, &parameters.memh), "ucp_mem_map");
    return parameters;
  }

  void consume(std::span<const std::byte> payload) {
    read_every_line(payload);
    ++received_;
  }

  static void on_sent(void* request, ucs_status_t status, void* user_data) {
    check(status, "send");
    --static_cast<Connection*>(user_data)->sends_pending_;
    ucp_request_free(request);
  }

  template <class Details>
  static void on_received(void* request, ucs_status_t status, Details /*details*/,
                          void* user_data) {
    check(status, "receive");
    auto& self = *static_cast<Connection*>(user_data);
    self.consume(self.incoming_);
    ucp_request_free(request);
  }

  /// An eager payload is read in place, and any other is fetched first.
  static ucs_status_t on_active_message(void* user_data, const void* /*header*/,
                                        std::size_t /*header_size*/, void* data, std::size_t size,
                                        const ucp_am_recv_param_t* details) {
    auto& self = *static_cast<Connection*>(user_data);
    if ((details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      self.consume({static_cast<const std::byte*>(data), size});
      return UCS_OK;
    }
    if (!is_pending(ucp_am_recv_data_nbx(self.worker_, data, self.incoming_.data(), size,
                                         &self.receive_am_),
                    "fetch")) {
      self.consume(self.incoming_);
    }
    return UCS_INPROGRESS;
  }

  std::span<std::byte> outgoing_;
  std::span<std::byte> incoming_;
  std::size_t window_ = 1;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_request_param_t send_{};
  ucp_request_param_t send_eager_{};
  ucp_request_param_t receive_tag_{};
  ucp_request_param_t receive_am_{};
  std::size_t sends_pending_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t expected_ = 0;
};

template <Api api>
void stream(Connection& connection, bool is_client, std::uint64_t count) {
  if (!is_client) {
    connection.receive<api>(count);
    return;
  }
  for (; count > 0; --count) {
    connection.send<api>();
  }
}

template <Api api>
void ping_pong(Connection& connection, bool is_client, std::uint64_t count) {
  for (; count > 0; --count) {
    if (is_client) {
      connection.send<api>();
    }
    connection.receive<api>(1);
    if (!is_client) {
      connection.send<api>();
    }
  }
}

template <Api api>
Method method(const char* name, Connection& connection, bool is_client, bool streams) {
  return {name,
          std::bind_front(streams ? stream<api> : ping_pong<api>, std::ref(connection), is_client)};
}

}  // namespace
}  // namespace railyard::bench

int main(int argc, char** argv) try {
  using namespace railyard::bench;
  std::string_view test = argc > 3 ? argv[1] : "";
  const bool only_tags = test.starts_with("tag-");
  test.remove_prefix(only_tags ? 4 : 0);
  std::vector<std::size_t> sizes;
  for (int index = 3; index < argc; ++index) {
    sizes.push_back(std::stoul(argv[index]));
  }
  if ((test != "lat" && test != "stream") || std::ranges::min(sizes) == 0) {
    throw std::runtime_error("usage: ucx [tag-]lat|[tag-]stream SECONDS BYTES...");
  }
  const bool streams = test == "stream";
  ProcessPair pair;
  Connection connection(pair, std::ranges::max(sizes), streams);
  pair.while_waiting([&connection] { connection.progress(); });
  for (const std::size_t size : sizes) {
    connection.set_size(size);
    std::vector methods{method<Api::tag>("tag", connection, pair.is_client(), streams),
                        method<Api::am>("am", connection, pair.is_client(), streams),
                        method<Api::am_eager>("eager am", connection, pair.is_client(), streams)};
    methods.resize(only_tags ? 1 : methods.size());
    pair.report_best(methods, std::stod(argv[2]), streams ? 1 : 2);
  }
  pair.exit();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
