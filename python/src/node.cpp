#include <thread>

#include "buffer.hpp"
#include "memory.hpp"
#include "session.hpp"

namespace railyard::python {
namespace {

using Settings = std::vector<std::pair<std::string_view, nb::bytes>>;

/// Python has no `writable` event to resume on, so its operations queue.
constexpr std::string_view default_backlog = "65536";

/// A node that shuts down on a thread of its own. That waits for the handlers, which need the GIL
/// and may never return, so Python must be free to stop waiting.
class OwnedNode {
 public:
  explicit OwnedNode(const Settings& settings) {
    for (const auto& [name, value] : settings) {
      config_.set(name, as_text(bytes_of(value))).value();
    }
    const WithoutGil released;
    config_.complete().value();
    if (!config_.is_set("backlog")) {
      config_.set("backlog", default_backlog).value();
    }
    node_ = owner_ = std::make_shared<Node>(Node::start(config_).value());
  }
  OwnedNode(const OwnedNode&) = delete;
  OwnedNode& operator=(const OwnedNode&) = delete;
  ~OwnedNode() {
    const WithoutGil released;
    owner_.reset();
  }

  /// The node stays usable while it drains.
  [[nodiscard]] std::shared_ptr<Node> get() const {
    std::shared_ptr<Node> node = node_.lock();
    if (!node) {
      throw BadResultAccess(Error(Errc::shut_down, "the node is closed"));
    }
    return node;
  }
  [[nodiscard]] const Config& config() const { return config_; }

  /// Only the first call starts the operation, whose result says whether nothing was cut short.
  void shutdown(double deadline, Operation& operation) {
    if (!owner_) {
      return;
    }
    operation.start([&](Finisher finisher) {
      std::thread([node = std::move(owner_), deadline, finish = std::move(finisher)]() mutable {
        const bool drained = node->shutdown(deadline_at(deadline)).has_value();
        node.reset();
        finish({}, [drained] { return nb::bool_(drained); });
      }).detach();
      return Function<void()>();
    });
  }

 private:
  Config config_;
  std::shared_ptr<Node> owner_;
  std::weak_ptr<Node> node_;
};

nb::dict list_separators() {
  nb::dict separators;
  for (const Setting& setting : Config::settings()) {
    if (setting.separator != 0) {
      separators[to_python(setting.name)] = nb::bytes(&setting.separator, 1);
    }
  }
  return separators;
}

nb::tuple identity_of(const OwnedNode& self) {
  const std::shared_ptr<Node> node = self.get();
  return nb::make_tuple(to_python(node->address()), to_python(node->name()), node->incarnation(),
                        node->worker_count());
}

/// Makes a call that may take long, or wait for another thread.
auto without_gil(const OwnedNode& self, const auto& ask) {
  const WithoutGil released;
  return ask(*self.get()).value();
}

OwnedRegion register_buffer(const OwnedNode& self, nb::pointer_and_handle<Buffer> buffer,
                            std::uint8_t rights) {
  const auto ask = [&](Node& node) {
    return node.register_memory(buffer.p->bytes, static_cast<Rights>(rights));
  };
  return OwnedRegion(without_gil(self, ask), Reference(buffer.h));
}

OwnedRegion allocate(const OwnedNode& self, std::size_t size, std::string_view device,
                     std::uint8_t rights) {
  return OwnedRegion(without_gil(self, [&](Node& node) {
    return device.empty() ? node.allocate(size, static_cast<Rights>(rights))
                          : node.allocate_on(device, size, static_cast<Rights>(rights));
  }));
}

SessionHandle connect(const Worker& worker, std::string_view address,
                      std::optional<unsigned> peer_worker, const nb::bytes& greeting, bool wait) {
  const ConnectOptions options{.worker = peer_worker,
                               .greeting = bytes_of(greeting),
                               .retry_until = wait ? no_deadline : Deadline()};
  return {worker.connect(address, options).value()};
}

std::size_t poll_for_work(const Worker& worker, double deadline) {
  std::size_t work = 0;
  poll_until(worker, deadline_at(deadline), [&](std::size_t done) {
    work = done;
    return work != 0;
  });
  return work;
}

}  // namespace

void bind_node(nb::module_& module) {
  module.def("list_separators", list_separators);
  nb::class_<Worker>(module, "Worker").def("connect", connect).def("poll", poll_for_work);
  nb::class_<OwnedNode>(module, "Node")
      .def(nb::init<const Settings&>())
      .def("identity", identity_of)
      .def("setting", [](const OwnedNode& self,
                         std::string_view name) { return to_python(self.config().get(name)); })
      .def("worker",
           [](const OwnedNode& self, unsigned index) { return self.get()->worker(index); })
      .def("launch",
           [](const OwnedNode& self) {
             without_gil(self, [](Node& node) { return node.launch({}, Pinning::leave); });
           })
      .def("register", register_buffer)
      .def("allocate", allocate)
      .def("status",
           [](const OwnedNode& self) {
             return to_python(to_json(without_gil(self, [](Node& node) { return node.status(); })));
           })
      .def("reload_cluster_keys",
           [](const OwnedNode& self) {
             without_gil(self, [](Node& node) { return node.reload_cluster_keys(); });
           })
      .def("shutdown", &OwnedNode::shutdown);
}

}  // namespace railyard::python
