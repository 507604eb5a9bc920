#include "efa_pmd/rail.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "efa_pmd/device_watch.hpp"
#include "efa_pmd/library.hpp"
#include "efa_pmd/manager.hpp"
#include "efa_pmd/nids.hpp"
#include "efa_pmd/port.hpp"
#include "efa_pmd/settings.hpp"

namespace railyard::efa {
namespace {

// A working rail answers in well under this, and each further one costs an address handle.
constexpr auto try_next_rail_after = std::chrono::milliseconds(250);

std::optional<Metadata> metadata_of(const pmd::RailInfo& rail) {
  Decoder decoder(rail.metadata);
  const auto metadata = decoder.get<Metadata>();
  return decoder.ok() ? std::optional(metadata) : std::nullopt;
}

class Rail final : public pmd::Rail {
 public:
  Rail(pmd::RailContext& context, std::shared_ptr<const Nic> nic, Nid nid,
       std::optional<SocketAddress> host, std::shared_ptr<Manager> rail_manager)
      : loop(context.loop),
        host_address(host),
        manager(std::move(rail_manager)),
        nic_(std::move(nic)),
        nid_(std::move(nid)),
        watch_(loop, nic_,
               [this, &context] {
                 manager->abandon();
                 if (context.on_change) {
                   context.on_change();
                 }
               }),
        handshakes_(*this, context) {
    manager->serve(handshakes_);
  }
  ~Rail() override { Manager::retire(std::move(manager)); }

  /// An EFA's port is active whatever happens to its link. One lane fills it, since SRD spreads a
  /// queue pair's packets over many paths, and further lanes would share the queue pairs anyway.
  [[nodiscard]] pmd::RailInfo describe() const override {
    return {
        .nid = nid_, .up = !is_defunct(), .metadata = Encoder().put(manager->metadata()).take()};
  }
  [[nodiscard]] bool is_defunct() const override { return nic_->defunct; }
  [[nodiscard]] std::string device() const override { return nic_->name; }
  /// The fabric is flat, so every peer is equally near.
  [[nodiscard]] std::optional<unsigned> distance_to(const pmd::RailInfo& peer,
                                                    const pmd::Route& /*route*/) const override {
    return metadata_of(peer) ? std::optional(0U) : std::nullopt;
  }

  Result<std::shared_ptr<pmd::Port>> open_port(const pmd::PortSpec& spec) override {
    return is_defunct() ? defunct_error(*nic_) : Port::open(nic_, spec, loop.inbox());
  }

  std::unique_ptr<pmd::Attempt> connect(const std::shared_ptr<pmd::Port>& port,
                                        const pmd::RailInfo& peer, const pmd::Route& route,
                                        Bytes ticket,
                                        Function<void(Result<pmd::Connection>)> on_done) override {
    return handshakes_.connect(port, route, ticket, std::move(on_done), [&](pmd::Request& request) {
      if (is_defunct()) {
        return Status(defunct_error(*nic_));
      }
      const auto metadata = metadata_of(peer);
      return metadata
                 ? manager->add_carrier(request, *metadata)
                 : Error(Errc::protocol, "the peer's description of its EFA rail is malformed");
    });
  }

  std::shared_ptr<pmd::Registrar> registrar() override { return make_registrar(nic_); }

  EventLoop& loop;
  std::optional<SocketAddress> host_address;
  std::shared_ptr<Manager> manager;

 private:
  std::shared_ptr<const Nic> nic_;
  Nid nid_;
  DeviceWatch watch_;
  pmd::Handshakes handshakes_;
};

/// Tries one rail after another, without giving up on the earlier ones.
class StreamAttempt final : public pmd::Attempt {
 public:
  StreamAttempt(std::span<pmd::Rail* const> rails, const ManagerAddress& peer,
                Function<void(Result<Fd>)> on_done)
      : race_(std::make_shared<Race>(rails.size(), std::move(on_done))) {
    Duration wait{};
    for (pmd::Rail* const any : rails) {
      const Rail& rail = static_cast<Rail&>(*any);
      starts_.push_back(rail.loop.after(wait, [this, peer, manager = std::weak_ptr(rail.manager)] {
        start(manager.lock().get(), peer);
      }));
      wait += try_next_rail_after;
    }
  }

 private:
  struct Race {
    std::size_t runners = 0;
    Function<void(Result<Fd>)> on_done;
  };

  void start(Manager* manager, const ManagerAddress& peer) const {
    const auto finish = [weak = std::weak_ptr(race_)](Result<Fd> socket) {
      const auto race = weak.lock();
      // A refusal by the far device would be the same on every rail.
      if (race && race->on_done &&
          (socket || --race->runners == 0 || socket.error().code() != Errc::unreachable)) {
        std::exchange(race->on_done, {})(std::move(socket));
      }
    };
    if (manager != nullptr) {
      manager->open_stream(peer, finish);
    } else {
      finish(Error(Errc::unreachable, "this node's rail has been removed"));
    }
  }

  std::shared_ptr<Race> race_;
  std::vector<Subscription> starts_;
};

/// Says why a device can have no small NID. Of two that would share one, the first by name keeps
/// it, so that all the nodes on a host agree.
std::optional<std::string> why_no_small_nid(const Nic& nic, const FoundNics& found,
                                            const Settings& settings) {
  if (!settings.host_address) {
    return "the host has no IPv4 address";
  }
  if (!nic.slot) {
    return "sysfs does not show its PCI address";
  }
  const Nic& first = **std::ranges::find(found.nics, nic.slot, &Nic::slot);
  if (&first != &nic) {
    return fmt::format("it has the PCI bus and devfn of {}, in another domain, and so its NID",
                       first.name);
  }
  return std::nullopt;
}

Result<Nid> name_rail(Net net, const Nic& nic, const ManagerAddress& address,
                      const FoundNics& found, const Settings& settings) {
  if (settings.nid != Settings::NidSize::large) {
    const auto obstacle = why_no_small_nid(nic, found, settings);
    if (!obstacle) {
      return small_nid(net, *settings.host_address, *nic.slot);
    }
    if (settings.nid == Settings::NidSize::small) {
      return fail(Errc::bad_config, "{} can have no small NID: {}; give it nid=large", nic.name,
                  *obstacle);
    }
    log(LogLevel::warning, "{} gets a large NID: {}", nic.name, *obstacle);
  }
  if (auto nid = large_nid(net, address)) {
    return std::move(*nid);
  }
  return fail(Errc::bad_config, "{} can have no large NID, since its GID {} is not link-local",
              nic.name, to_string(nic.gid));
}

Result<std::unique_ptr<pmd::Rail>> open_rail(Net net, const std::shared_ptr<const Nic>& nic,
                                             const FoundNics& found, const Settings& settings,
                                             pmd::RailContext& context) {
  if (nic->max_send_size < pmd::standard_frame_size) {
    return fail(Errc::no_device, "{} sends at most {} bytes at once, and frames need {}", nic->name,
                nic->max_send_size, pmd::standard_frame_size);
  }
  auto queue = ManagerQp::open_queue(nic);
  auto nid = queue ? name_rail(net, *nic, {nic->gid, queue->srd->address()}, found, settings)
                   : queue.error();
  if (!nid) {
    return nid.error();
  }
  return std::make_unique<Rail>(
      context, nic, std::move(*nid), settings.host_address,
      std::make_shared<Manager>(context, nic, std::move(*queue), settings.max_handles));
}

Error no_such_device(const std::string& wanted, const FoundNics& found) {
  for (const auto& [name, failure] : found.failures) {
    if (name == wanted) {
      return failure;
    }
  }
  if (!library().status()) {
    return library().status().error();  // libibverbs lists no device without its provider.
  }
  std::vector<std::string> names;
  names.reserve(found.nics.size());
  for (const auto& nic : found.nics) {
    names.push_back(nic->name);
  }
  return fail(Errc::no_device, "there is no EFA device {}; {}", quote(wanted),
              names.empty() ? "this host has none: attach one, and load the efa module"
                            : "this host has " + join(names));
}

}  // namespace

Result<std::vector<std::unique_ptr<pmd::Rail>>> open_rails(const RailSpec& spec,
                                                           pmd::RailContext& context) {
  const bool named = !spec.device.empty();
  const FoundNics found = find_nics();
  const auto settings = Settings::parse(spec);
  if (!settings) {
    return settings.error();
  }
  std::vector<std::unique_ptr<pmd::Rail>> rails;
  auto failures = named ? decltype(found.failures)() : found.failures;
  for (const auto& nic : found.nics) {
    if (named ? nic->name != spec.device : spec.except.contains(nic->name)) {
      continue;
    }
    auto rail = open_rail(spec.net, nic, found, *settings, context);
    if (rail) {
      rails.push_back(std::move(*rail));
    } else if (named || rail.error().code() == Errc::bad_config) {
      return rail.error();
    } else {
      failures.emplace_back(nic->name, rail.error());
    }
  }
  if (named && rails.empty()) {
    return no_such_device(spec.device, found);
  }
  std::erase_if(failures, [&](const auto& failure) { return spec.except.contains(failure.first); });
  for (const auto& [name, failure] : failures) {
    log(LogLevel::warning, "not using {}: {}", name, failure.detail());
  }
  return rails;
}

std::optional<SocketAddress> host_address_of(const pmd::Rail& rail) {
  return static_cast<const Rail&>(rail).host_address;
}

std::unique_ptr<pmd::Attempt> open_stream(std::span<pmd::Rail* const> rails, const Nid& peer,
                                          Function<void(Result<Fd>)> on_done) {
  return std::make_unique<StreamAttempt>(rails, manager_address_of(peer).value_or(ManagerAddress{}),
                                         std::move(on_done));
}

}  // namespace railyard::efa
