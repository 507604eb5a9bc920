// Regions, keys and leases, and the operations on a peer's memory.

#include "c_api/options.hpp"

namespace railyard::c {
namespace {

static_assert(RY_READ == static_cast<int>(Rights::read) &&
              RY_READ_WRITE == static_cast<int>(Rights::read_write) &&
              RY_ATOMIC_XOR == static_cast<int>(AtomicOp::bit_xor));
static_assert(sizeof(ry_key) == sizeof(Key) && alignof(ry_key) == alignof(Key));
static_assert(sizeof(ry_range) == sizeof(Range) &&
              offsetof(ry_range, remote) == offsetof(Range, remote) &&
              offsetof(ry_range, size) == offsetof(Range, size));
static_assert(sizeof(ry_page_run) == sizeof(PageRun) &&
              offsetof(ry_page_run, page_size) == offsetof(PageRun, page_size));
static_assert(sizeof(ry_remote_page_run) == sizeof(RemotePageRun) &&
              offsetof(ry_remote_page_run, page_size) == offsetof(RemotePageRun, page_size));

Rights rights_of(int rights) { return enumerator(rights, Rights::read_write); }

template <class C>
auto list_of(const C* first, std::size_t count) {
  return span_of(pointer_to(first), count);
}

PagePairs page_pairs_of(const ry_page_pairs* given) {
  const ry_page_pairs pages = read_struct(given);
  return {&object(pages.local), span_of(pages.local_indices, pages.count), &object(pages.remote),
          span_of(pages.remote_indices, pages.count)};
}

Atomic atomic_of(const ry_atomic_request* given) {
  const ry_atomic_request request = read_struct(given);
  return {.op = enumerator(request.op, AtomicOp::bit_xor),
          .remote = &object(request.remote),
          .remote_offset = request.remote_offset,
          .operand = request.operand,
          .expected = request.expected,
          .size = request.size != 0 ? request.size : sizeof(std::uint64_t)};
}

/// Starts a put or a get.
template <class Start>
ry_status transfer_with(const ry_options* options, std::uint64_t* operation, const Start& start) {
  return guard_into(operation, [&] {
    const GivenOptions given(
        options, GivenOptions::deadline | GivenOptions::precondition | GivenOptions::notify);
    return given.start<Completion>(
        [&](Completion on_done) { return start(given.for_transfer(std::move(on_done))); });
  });
}

/// Gives `wait` the notification, or no argument if there is none.
template <class Wait>
Status with_notification(const ry_message* notify, const Wait& wait) {
  return notify != nullptr ? wait(notification_of(*notify)) : wait();
}

/// Starts a revocation.
template <class Start>
ry_status revoke_with(const ry_options* options, const Start& start) {
  return guard([&] {
    return GivenOptions(options, 0).start<Completion>([&](Completion on_done) {
      if (!on_done) {
        refuse("a revocation needs a callback or a queue; or use the form that waits");
      }
      return start(std::move(on_done));
    });
  });
}

}  // namespace
}  // namespace railyard::c

using namespace railyard;
using namespace railyard::c;

extern "C" {

ry_status ry_key_decode(const void* data, size_t size, ry_key* key) {
  return guard_into(key, [&] { return Key::decode(bytes_at(data, size)); });
}

uint64_t ry_key_size(const ry_key* key) {
  return guard_or<uint64_t>(0, [&] { return object(key).size(); });
}

int ry_key_rights(const ry_key* key) {
  return guard_or(0, [&] { return static_cast<int>(object(key).rights()); });
}

ry_status ry_region_register(ry_node* node, void* memory, size_t size, int rights,
                             ry_region** region) {
  return guard_into(region, [&] {
    return object(node).register_memory(buffer_at(memory, size), rights_of(rights));
  });
}

ry_status ry_region_register_async(ry_node* node, void* memory, size_t size, int rights,
                                   void (*on_done)(void*, const ry_error*, ry_region*),
                                   void* context) {
  return guard([&] {
    auto finish = [report = require(on_done), context,
                   kept = std::make_unique<Region>()](Result<Region> region) mutable {
      if (region) {
        *kept = std::move(*region);
        report(context, nullptr, handle_to<ry_region>(*kept.release()));
      } else {
        report(context, handle_to(region.error()), nullptr);
      }
    };
    object(node).register_memory(buffer_at(memory, size), rights_of(rights), std::move(finish));
  });
}

ry_status ry_region_allocate(ry_node* node, const char* device, size_t size, int rights,
                             ry_region** region) {
  return guard_into(region, [&] {
    return device != nullptr ? object(node).allocate_on(device, size, rights_of(rights))
                             : object(node).allocate(size, rights_of(rights));
  });
}

void ry_region_destroy(ry_region* region) { delete pointer_to(region); }

void* ry_region_data(const ry_region* region) {
  return guard_or<void*>(nullptr, [&] { return object(region).bytes().data(); });
}

size_t ry_region_size(const ry_region* region) {
  return guard_or<size_t>(0, [&] { return object(region).bytes().size(); });
}

ry_status ry_region_key(const ry_region* region, ry_key* key) {
  return guard_into(key, [&] { return object(region).key(); });
}

ry_status ry_region_issue_key(const ry_region* region, size_t offset, size_t size, int rights,
                              ry_key* key) {
  return guard_into(key, [&] { return object(region).issue_key(offset, size, rights_of(rights)); });
}

ry_status ry_region_revoke(const ry_region* region, const ry_key* key, const ry_options* options) {
  return revoke_with(options, [&](Completion on_done) {
    return object(region).revoke(object(key), [finish = std::move(on_done)] { finish({}); });
  });
}

ry_status ry_region_revoke_and_wait(const ry_region* region, const ry_key* key) {
  return guard([&] { return object(region).revoke_and_wait(object(key)); });
}

ry_status ry_copy_memory(void* to, const void* from, size_t size) {
  return guard([&] { return copy_memory(buffer_at(to, size), bytes_at(from, size)); });
}

ry_status ry_put(ry_session* session, const ry_range* ranges, size_t count,
                 const ry_options* options, uint64_t* operation) {
  return transfer_with(options, operation, [&](TransferOptions&& converted) {
    return borrow(session)->put(list_of(ranges, count), std::move(converted));
  });
}

ry_status ry_get(ry_session* session, const ry_range* ranges, size_t count,
                 const ry_options* options, uint64_t* operation) {
  return transfer_with(options, operation, [&](TransferOptions&& converted) {
    return borrow(session)->get(list_of(ranges, count), std::move(converted));
  });
}

ry_status ry_put_and_wait(ry_session* session, const ry_range* ranges, size_t count,
                          const ry_message* notify, ry_deadline deadline) {
  return guard([&] {
    return with_notification(notify, [&](const auto&... notice) {
      return borrow(session)->put_and_wait(list_of(ranges, count), notice...,
                                           deadline_of(deadline));
    });
  });
}

ry_status ry_get_and_wait(ry_session* session, const ry_range* ranges, size_t count,
                          const ry_message* notify, ry_deadline deadline) {
  return guard([&] {
    return with_notification(notify, [&](const auto&... notice) {
      return borrow(session)->get_and_wait(list_of(ranges, count), notice...,
                                           deadline_of(deadline));
    });
  });
}

ry_status ry_atomic(ry_session* session, const ry_atomic_request* request,
                    const ry_options* options, uint64_t* operation) {
  return guard_into(operation, [&] {
    const GivenOptions given(options, GivenOptions::deadline | GivenOptions::precondition);
    return given.start<AtomicHandler>([&](AtomicHandler on_done) {
      return borrow(session)->atomic(atomic_of(request), std::move(on_done), given.for_call());
    });
  });
}

ry_status ry_atomic_and_wait(ry_session* session, const ry_atomic_request* request,
                             ry_deadline deadline, uint64_t* old_value) {
  return guard_into(old_value, [&] {
    return borrow(session)->atomic_and_wait(atomic_of(request), deadline_of(deadline));
  });
}

ry_status ry_page_list_create(const ry_page_run* runs, size_t count, ry_page_list** list) {
  return guard_into(list, [&] { return PageList::create(list_of(runs, count)); });
}

size_t ry_page_list_size(const ry_page_list* list) {
  return guard_or<size_t>(0, [&] { return object(list).size(); });
}

void ry_page_list_destroy(ry_page_list* list) { delete pointer_to(list); }

ry_status ry_remote_page_list_create(const ry_remote_page_run* runs, size_t count,
                                     ry_remote_page_list** list) {
  return guard_into(list, [&] { return RemotePageList::create(list_of(runs, count)); });
}

size_t ry_remote_page_list_size(const ry_remote_page_list* list) {
  return guard_or<size_t>(0, [&] { return object(list).size(); });
}

void ry_remote_page_list_destroy(ry_remote_page_list* list) { delete pointer_to(list); }

ry_status ry_put_pages(ry_session* session, const ry_page_pairs* pages, const ry_options* options,
                       uint64_t* operation) {
  return transfer_with(options, operation, [&](TransferOptions&& converted) {
    return borrow(session)->put(page_pairs_of(pages), std::move(converted));
  });
}

ry_status ry_get_pages(ry_session* session, const ry_page_pairs* pages, const ry_options* options,
                       uint64_t* operation) {
  return transfer_with(options, operation, [&](TransferOptions&& converted) {
    return borrow(session)->get(page_pairs_of(pages), std::move(converted));
  });
}

ry_status ry_put_pages_and_wait(ry_session* session, const ry_page_pairs* pages,
                                const ry_message* notify, ry_deadline deadline) {
  return guard([&] {
    return with_notification(notify, [&](const auto&... notice) {
      return borrow(session)->put_and_wait(page_pairs_of(pages), notice..., deadline_of(deadline));
    });
  });
}

ry_status ry_get_pages_and_wait(ry_session* session, const ry_page_pairs* pages,
                                const ry_message* notify, ry_deadline deadline) {
  return guard([&] {
    return with_notification(notify, [&](const auto&... notice) {
      return borrow(session)->get_and_wait(page_pairs_of(pages), notice..., deadline_of(deadline));
    });
  });
}

ry_status ry_lease_create(const ry_page_list* list, const uint32_t* indices, size_t count,
                          int rights, ry_lease** lease) {
  return guard_into(lease,
                    [&] { return object(list).lease(span_of(indices, count), rights_of(rights)); });
}

ry_status ry_lease_key(const ry_lease* lease, ry_key* key) {
  return guard_into(key, [&] { return object(lease).key(); });
}

ry_status ry_lease_revoke(const ry_lease* lease, ry_worker* worker, const ry_options* options) {
  return revoke_with(options, [&](Completion on_done) {
    return object(lease).revoke(*borrow(worker), std::move(on_done));
  });
}

ry_status ry_lease_revoke_and_wait(const ry_lease* lease) {
  return guard([&] { return object(lease).revoke_and_wait(); });
}

void ry_lease_destroy(ry_lease* lease) { delete pointer_to(lease); }

}  // extern "C"
