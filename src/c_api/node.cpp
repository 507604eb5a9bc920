// Nodes, their rails and their paths.

#include "base/errors.hpp"
#include "c_api/boundary.hpp"

namespace railyard::c {
namespace {

static_assert(RY_LEAVE_UNPINNED == static_cast<int>(Pinning::leave) &&
              RY_RAILS_CLEAR == static_cast<int>(RailChange::Kind::clear));
static_assert(sizeof(ry_gid) == sizeof(Gid) && sizeof(ry_path_record) == sizeof(PathRecord) &&
              offsetof(ry_path_record, mtu) == offsetof(PathRecord, mtu) &&
              offsetof(ry_path_record, preference) == offsetof(PathRecord, preference));

RailChange rail_change_of(const ry_rail_change* given) {
  const ry_rail_change change = read_struct(given);
  return {.kind = enumerator(change.kind, RailChange::Kind::clear),
          .rails = require(change.rails),
          .value = change.value,
          .share = change.share != 0 ? change.share : 1,
          .delay = Duration(change.delay_ns),
          .duration = Duration(change.duration_ns)};
}

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_node_start(const ry_config* config, ry_node** node) {
  return guard_into(node,
                    [&] { return Node::start(config != nullptr ? object(config) : Config()); });
}

ry_status ry_node_shutdown(ry_node* node, ry_deadline deadline) {
  return guard([&] { return object(node).shutdown(deadline_of(deadline)); });
}

void ry_node_destroy(ry_node* node) { delete pointer_to(node); }

const char* ry_node_address(const ry_node* node) {
  return guard_or("", [&] { return object(node).address().c_str(); });
}

const char* ry_node_name(const ry_node* node) {
  return guard_or("", [&] { return object(node).name().c_str(); });
}

uint64_t ry_node_incarnation(const ry_node* node) {
  return guard_or<uint64_t>(0, [&] { return object(node).incarnation(); });
}

unsigned ry_node_worker_count(const ry_node* node) {
  return guard_or(0U, [&] { return object(node).worker_count(); });
}

ry_status ry_node_worker(const ry_node* node, unsigned index, ry_worker** worker) {
  return guard_into(worker, [&]() -> Result<Worker> {
    if (const unsigned count = object(node).worker_count(); index >= count) {
      return fail(Errc::invalid_argument, "the node has no worker {}; choose one from 0 to {}",
                  index, count - 1);
    }
    return object(node).worker(index);
  });
}

ry_status ry_node_attach(ry_node* node, int pinning, ry_worker** worker) {
  return guard_into(worker,
                    [&] { return object(node).attach(enumerator(pinning, Pinning::leave)); });
}

ry_status ry_node_launch(ry_node* node, int pinning, void (*setup)(void*, ry_worker*),
                         void* context) {
  const auto set_up = [setup, context](const Worker& worker) {
    if (setup != nullptr) {
      setup(context, lend<ry_worker>(worker));
    }
  };
  return guard([&] { return object(node).launch(set_up, enumerator(pinning, Pinning::leave)); });
}

ry_status ry_node_discover(ry_node* node, const char* address, ry_peer_info** info) {
  return guard_into(info, [&] { return object(node).discover(require(address)); });
}

ry_status ry_node_status(const ry_node* node, char** json) {
  return guard_into(json, [&] { return to_json(object(node).status().value()); });
}

ry_status ry_node_config(const ry_node* node, ry_config** config) {
  return guard_into(config, [&] { return object(node).config(); });
}

ry_status ry_node_reload_cluster_keys(ry_node* node) {
  return guard([&] { return object(node).reload_cluster_keys(); });
}

ry_status ry_node_change_rails(ry_node* node, const ry_rail_change* change) {
  return guard([&] { return object(node).change_rails(rail_change_of(change)); });
}

ry_status ry_query_status(const char* name, char** json) {
  return guard_into(json, [&] { return query_status(require(name)); });
}

ry_status ry_query_config(const char* name, char** yaml) {
  return guard_into(yaml, [&] { return query_config(require(name)); });
}

ry_status ry_change_rails(const char* name, const ry_rail_change* change) {
  return guard([&] { return change_rails(require(name), rail_change_of(change)); });
}

ry_status ry_path_find(const ry_node* node, const ry_gid* source, const ry_gid* destination,
                       uint16_t pkey, ry_path_record* path) {
  return guard_into(path, [&] {
    return object(node).path_cache().find(object(source), object(destination), pkey);
  });
}

ry_status ry_path_for_each(const ry_node* node, const ry_gid* source, const ry_gid* destination,
                           void (*visit)(void*, const ry_path_record*), void* context) {
  return guard([&] {
    return object(node).path_cache().for_each(object(source), object(destination),
                                              [show = require(visit), context](PathRecord path) {
                                                show(context, handle_to<ry_path_record>(path));
                                              });
  });
}

ry_status ry_path_report_failure(const ry_node* node, const ry_path_record* path) {
  return guard([&] { object(node).path_cache().report_failure(object(path)); });
}

}  // extern "C"
