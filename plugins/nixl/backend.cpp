// NIXL's view of `Engine`. Only this file needs NIXL's headers, so it translates and decides
// nothing.

#include <backend/backend_plugin.h>

#include <cstdio>

#include "engine.hpp"
#include "release.hpp"

namespace railyard::nixl_plugin {
namespace {

/// NIXL passes on only a number, so the cause and the remedy go to standard error.
template <class T>
nixl_status_t report(const Result<T>& result) {
  if (result) {
    return NIXL_SUCCESS;
  }
  std::fprintf(stderr, "railyard: NIXL back end: %s\n", explain(result.error()).c_str());
  switch (result.error().code()) {
    case Errc::invalid_argument:
    case Errc::out_of_range:
    case Errc::too_large:
      return NIXL_ERR_INVALID_PARAM;
    case Errc::auth_failed:
    case Errc::access_denied:
      return NIXL_ERR_NOT_ALLOWED;
    case Errc::cancelled:
      return NIXL_ERR_CANCELED;
    default:
      return is_disconnect(result.error()) ? NIXL_ERR_REMOTE_DISCONNECT : NIXL_ERR_BACKEND;
  }
}

// NIXL only stores and compares a back end's pointers to metadata, so they can be numbers.
MemoryId id_of(const nixlBackendMD* metadata) {
  return MemoryId{reinterpret_cast<std::uintptr_t>(metadata)};
}

nixl_status_t hand_out(const Result<MemoryId>& id, nixlBackendMD*& metadata) {
  metadata = reinterpret_cast<nixlBackendMD*>(id.value_or(MemoryId::none));
  return report(id);
}

std::vector<Descriptor> descriptors_of(const nixl_meta_dlist_t& list) {
  std::vector<Descriptor> descriptors;
  descriptors.reserve(static_cast<std::size_t>(list.descCount()));
  for (const nixlMetaDesc& each : list) {
    descriptors.push_back({each.addr, each.len, id_of(each.metadataP)});
  }
  return descriptors;
}

nixl_mem_list_t kinds_of_memory() { return {DRAM_SEG, VRAM_SEG}; }

struct Request final : nixlBackendReqH {
  explicit Request(std::unique_ptr<Transfer> prepared) : transfer(std::move(prepared)) {}

  std::unique_ptr<Transfer> transfer;
};

Transfer& transfer_of(nixlBackendReqH* request) {
  return *static_cast<Request*>(request)->transfer;
}

class Backend final : public nixlBackendEngine {
 public:
  Backend(const nixlBackendInitParams* parameters, std::unique_ptr<Engine> engine)
      : nixlBackendEngine(parameters), engine_(std::move(engine)) {}

  bool supportsRemote() const override { return true; }
  bool supportsLocal() const override { return true; }
  bool supportsNotif() const override { return true; }
  nixl_mem_list_t getSupportedMems() const override { return kinds_of_memory(); }

  nixl_status_t registerMem(const nixlBlobDesc& memory, const nixl_mem_t& /*kind*/,
                            nixlBackendMD*& metadata) override {
    return hand_out(
        engine_->register_memory({reinterpret_cast<std::byte*>(memory.addr), memory.len}),
        metadata);
  }

  nixl_status_t deregisterMem(nixlBackendMD* metadata) override {
    return report(engine_->memory().deregister(id_of(metadata)));
  }

  nixl_status_t getPublicData(const nixlBackendMD* metadata, std::string& bytes) const override {
    const auto description = engine_->memory().describe(id_of(metadata));
    bytes = description.value_or("");
    return report(description);
  }

  nixl_status_t loadRemoteMD(const nixlBlobDesc& memory, const nixl_mem_t& /*kind*/,
                             const std::string& /*agent*/, nixlBackendMD*& metadata) override {
    return hand_out(engine_->memory().load(memory.metaInfo), metadata);
  }

  nixl_status_t loadLocalMD(nixlBackendMD* registered, nixlBackendMD*& metadata) override {
    const auto description = engine_->memory().describe(id_of(registered));
    return hand_out(description ? engine_->memory().load(*description) : description.error(),
                    metadata);
  }

  nixl_status_t unloadMD(nixlBackendMD* metadata) override {
    engine_->memory().unload(id_of(metadata));
    return NIXL_SUCCESS;
  }

  nixl_status_t getConnInfo(std::string& contact) const override {
    contact = engine_->contact();
    return NIXL_SUCCESS;
  }

  nixl_status_t loadRemoteConnInfo(const std::string& agent, const std::string& contact) override {
    return report(engine_->add_peer(agent, contact));
  }

  /// A peer is dialled when it is loaded, and again when it is used.
  nixl_status_t connect(const std::string& agent) override { return report(engine_->peer(agent)); }

  nixl_status_t disconnect(const std::string& agent) override {
    engine_->remove_peer(agent);
    return NIXL_SUCCESS;
  }

  nixl_status_t prepXfer(const nixl_xfer_op_t& operation, const nixl_meta_dlist_t& local,
                         const nixl_meta_dlist_t& remote, const std::string& agent,
                         nixlBackendReqH*& request,
                         const nixl_opt_b_args_t* /*options*/) const override {
    auto prepared = engine_->prepare(operation == NIXL_WRITE ? Direction::write : Direction::read,
                                     agent, descriptors_of(local), descriptors_of(remote));
    request = prepared ? new Request(std::move(*prepared)) : nullptr;
    return report(prepared);
  }

  nixl_status_t postXfer(const nixl_xfer_op_t& /*operation*/, const nixl_meta_dlist_t& /*local*/,
                         const nixl_meta_dlist_t& /*remote*/, const std::string& /*agent*/,
                         nixlBackendReqH*& request,
                         const nixl_opt_b_args_t* options) const override {
    std::optional<std::string_view> notification;
    if (options != nullptr && options->hasNotif) {
      notification = options->notifMsg;
    }
    const Status posted = transfer_of(request).post(notification);
    return posted ? NIXL_IN_PROG : report(posted);
  }

  nixl_status_t checkXfer(nixlBackendReqH* request) const override {
    const Status status = transfer_of(request).check();
    return status.try_again() ? NIXL_IN_PROG : report(status);
  }

  /// This waits instead of refusing, since NIXL frees a request at the second attempt whatever the
  /// back end says.
  nixl_status_t releaseReqH(nixlBackendReqH* request) const override {
    const Status aborted = transfer_of(request).abort();
    if (aborted) {
      delete request;
    }
    return report(aborted);
  }

  nixl_status_t genNotif(const std::string& agent, const std::string& text) const override {
    return report(engine_->notify(agent, text));
  }

  nixl_status_t getNotifs(notif_list_t& notifications) override {
    notifications = engine_->take_notifications();
    return NIXL_SUCCESS;
  }

 private:
  std::unique_ptr<Engine> engine_;
};

nixlBackendEngine* create(const nixlBackendInitParams* parameters) {
  const nixl_b_params_t& options = *parameters->customParams;
  auto engine = Engine::start(parameters->localAgent, {options.begin(), options.end()});
  return report(engine) == NIXL_SUCCESS ? new Backend(parameters, std::move(*engine)) : nullptr;
}

/// Programs hand this list back to `create`, where a default value would hide the environment's.
nixl_b_params_t empty_options() {
  nixl_b_params_t options;
  for (const Setting& setting : Config::settings()) {
    if (setting.use != Setting::Use::daemon) {
      options.emplace(setting.name, "");
    }
  }
  return options;
}

nixlBackendPlugin table{
    .api_version = NIXL_PLUGIN_API_VERSION,
    .create_engine = create,
    .destroy_engine = [](nixlBackendEngine* engine) { delete engine; },
    .get_plugin_name = [] { return "RAILYARD"; },
    .get_plugin_version = [] { return RAILYARD_VERSION; },
    .get_backend_options = empty_options,
    .get_backend_mems = kinds_of_memory,
};

}  // namespace
}  // namespace railyard::nixl_plugin

nixlBackendPlugin* nixl_plugin_init() {
  using namespace railyard::nixl_plugin;
  return report(check_release(RAILYARD_NIXL_RELEASE)) == NIXL_SUCCESS ? &table : nullptr;
}

void nixl_plugin_fini() {}
