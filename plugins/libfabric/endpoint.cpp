#include "endpoint.hpp"

#include <cstring>
#include <mutex>

#include <rdma/fi_cm.h>

#include "operations.hpp"

namespace railyard::ofi {
namespace {

/// How long closing waits for messages that have completed here to reach their peers.
constexpr auto time_to_flush = std::chrono::seconds(30);
/// What is still under way after that has not completed, and may be dropped.
constexpr auto time_to_drain = std::chrono::seconds(1);
/// `FI_OPT_CUDA_API_PERMITTED`, which came in libfabric 1.18.
constexpr int cuda_api_permitted = 10;

/// The settings come from the environment, and from the file that it names.
Result<Node> start_node(const Address& source) {
  Config config;
  Status status = config.complete();
  const auto set = [&](std::string_view name, const std::string& value) {
    status = status ? config.set(name, value) : status;
  };
  // Without a key, anyone who reaches the port is a peer, so that takes an explicit address.
  const bool listens_everywhere = !config.is_set("listen") && config.get("no-auth") != "true";
  if (source.has_host() || source.has_port() || listens_everywhere) {
    set("listen", source.text());
  }
  // An MPI program may start any number of sends before their receives are posted.
  if (!config.is_set("backlog")) {
    set("backlog", std::to_string(queue_size));
  }
  return status ? Node::start(config) : status.error();
}

}  // namespace

int Endpoint::open(Domain& domain, fi_info* info, fid_ep** result, void* context) {
  if (info->ep_attr == nullptr || info->ep_attr->type != FI_EP_RDM) {
    return -FI_EINVAL;
  }
  Result<Node> node =
      start_node(Address::from(info->src_addr, info->src_addrlen).value_or(Address(domain.family)));
  if (!node) {
    warn(node.error().message());
    return -errno_of(node.error());
  }
  const std::optional<Address> name = Address::parse(node->address(), domain.family);
  if (!name || node->worker_count() != 1) {
    warn(name ? "an endpoint has one worker; unset `workers`, and choose no lcores in `eal`"
              : node->address() + " is no address of the family that the application asked for; " +
                    "correct the setting `listen` or `advertise`");
    return -FI_EINVAL;
  }
  *result = (new Endpoint(domain, *info, std::move(*node), *name, context))->handle();
  return 0;
}

Endpoint::Endpoint(Domain& domain, const fi_info& info, Node node, const Address& name,
                   void* context)
    : Object(FI_CLASS_EP, context),
      default_transmit_flags(info.tx_attr != nullptr ? info.tx_attr->op_flags & transmit_flags : 0),
      default_receive_flags(info.rx_attr != nullptr ? info.rx_attr->op_flags & receive_flags : 0),
      domain_(domain),
      caps_(info.caps),
      name_(name),
      node_(std::move(node)),
      worker_(node_.worker(0)) {
  static constinit auto table = table_of<fi_ops_ep>([](fi_ops_ep& ops) {
    ops.cancel = thunk<&Endpoint::cancel>;
    ops.getopt = thunk<&Endpoint::get_option>;
    ops.setopt = thunk<&Endpoint::set_option>;
    ops.tx_ctx = unsupported;
    ops.rx_ctx = unsupported;
    ops.tx_size_left = ops.rx_size_left = [](fid_ep* /*self*/) -> ssize_t { return -FI_ENOSYS; };
  });
  static constinit auto connection_table = table_of<fi_ops_cm>([](fi_ops_cm& ops) {
    ops.getname = thunk<&Endpoint::get_name>;
    ops.setname = unsupported;
    ops.getpeer = unsupported;
    ops.connect = unsupported;
    ops.listen = unsupported;
    ops.accept = unsupported;
    ops.reject = unsupported;
    ops.shutdown = unsupported;
    ops.join = unsupported;
  });
  handle()->ops = &table;
  handle()->cm = &connection_table;
  add_operations(*handle());
  // A worker gets sessions once it has been polled. They wait for `fi_enable`.
  worker_.poll();
}

Endpoint::~Endpoint() {
  Progress& progress = domain_->progress;
  {
    const std::lock_guard lock(progress);
    peers_.flush(after(time_to_flush), progress);
    progress.wait(no_deadline, [this] { return peers_.is_flushed(); });
    // The callbacks that the shutdown runs, without the lock, must find nothing of the domain's.
    completions_.unbind();
    rma_.close();
    std::erase(domain_->endpoints, this);
    progress.remove(worker_);
  }
  log_traffic();
  std::ignore = node_.shutdown(after(time_to_drain));
}

void Endpoint::log_traffic() const {
  const Result<NodeStatus> status = logs_info() ? node_.status() : Result<NodeStatus>(NodeStatus());
  if (!status) {
    return;
  }
  for (const NodeStatus::Rail& rail : status->rails) {
    log_info("rail " + rail.nid + " (" + rail.driver + ") sent " + std::to_string(rail.tx_bytes) +
             " bytes, received " + std::to_string(rail.rx_bytes) + ", and had " +
             std::to_string(rail.failovers) + " failovers");
  }
}

int Endpoint::bind(fid* other, std::uint64_t flags) {
  const std::lock_guard lock(domain_->progress);
  if (is_enabled_) {
    return -FI_EOPBADSTATE;
  }
  const auto is_ours = [this](const auto& object) { return &object.domain() == &*domain_; };
  switch (other->fclass) {
    case FI_CLASS_AV:
      return is_ours(AddressVector::of(other)) ? peers_.bind(AddressVector::of(other))
                                               : -FI_EDOMAIN;
    case FI_CLASS_CQ:
      return is_ours(CompletionQueue::of(other))
                 ? completions_.bind(CompletionQueue::of(other), flags)
                 : -FI_EDOMAIN;
    case FI_CLASS_CNTR:
      return is_ours(Counter::of(other)) ? completions_.bind(Counter::of(other), flags)
                                         : -FI_EDOMAIN;
    case FI_CLASS_EQ:
      return 0;
    default:
      return -FI_EINVAL;
  }
}

int Endpoint::control(int command, void* /*argument*/) {
  if (command != FI_ENABLE) {
    return -FI_ENOSYS;
  }
  const std::lock_guard lock(domain_->progress);
  if (!peers_.is_bound()) {
    return -FI_ENOAV;
  }
  if (!completions_.suffice_for(caps_)) {
    return -FI_ENOCQ;
  }
  if (!is_enabled_) {
    domain_->endpoints.push_back(this);
    domain_->progress.add(worker_);
    is_enabled_ = true;
  }
  return 0;
}

/// Holds the worker, so that what `body` starts acts at once.
template <class Body>
inline ssize_t Endpoint::on_worker(const Body& body) noexcept {
  const std::lock_guard lock(domain_->progress);
  if (!is_enabled_ || !worker_.attach()) [[unlikely]] {
    return -FI_EOPBADSTATE;
  }
  domain_->progress.note_call();
  const ssize_t result = guarded(body);
  std::ignore = worker_.detach();
  // Some applications try again without reading a queue.
  if (result == -FI_EAGAIN) [[unlikely]] {
    domain_->progress.poll();
  }
  return result;
}

[[gnu::flatten]] ssize_t Endpoint::post(const Send& send) noexcept {
  return on_worker([&] { return start_send(send, worker_, peers_, (caps_ & FI_HMEM) == 0); });
}

[[gnu::flatten]] ssize_t Endpoint::post(const Receive& receive) noexcept {
  return on_worker([&] { return receives_.start(receive); });
}

ssize_t Endpoint::post(const Transfer& transfer) noexcept {
  return on_worker([&] { return rma_.start(transfer); });
}

ssize_t Endpoint::post(const AtomicRequest& atomic) noexcept {
  return on_worker([&] { return start_atomic(atomic, peers_); });
}

ssize_t Endpoint::cancel(const void* context) {
  return on_worker([&] { return receives_.cancel(context); });
}

int Endpoint::get_name(void* name, std::size_t* size) const {
  return name_.copy_to(name, *size) ? 0 : -FI_ETOOSMALL;
}

int Endpoint::get_option(int level, int option, void* value, std::size_t* size) {
  if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) {
    return -FI_ENOPROTOOPT;
  }
  if (std::exchange(*size, sizeof(std::size_t)) < sizeof(std::size_t)) {
    return -FI_ETOOSMALL;
  }
  const std::lock_guard lock(domain_->progress);
  std::memcpy(value, &receives_.min_multi_receive, *size);
  return 0;
}

int Endpoint::set_option(int level, int option, const void* value, std::size_t size) {
  if (level == FI_OPT_ENDPOINT && option == cuda_api_permitted && size == sizeof(bool)) {
    return *static_cast<const bool*>(value) || (caps_ & FI_HMEM) == 0 ? 0 : -FI_EOPNOTSUPP;
  }
  if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) {
    return -FI_ENOPROTOOPT;
  }
  if (size != sizeof(std::size_t)) {
    return -FI_EINVAL;
  }
  const std::lock_guard lock(domain_->progress);
  std::memcpy(&receives_.min_multi_receive, value, size);
  return 0;
}

}  // namespace railyard::ofi
