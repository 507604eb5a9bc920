#include "event_queue.hpp"

#include <poll.h>

#include "domain.hpp"

namespace railyard::ofi {

int EventQueue::open(Fabric& fabric, fi_eq_attr* attributes, fid_eq** result, void* context) {
  if ((attributes->flags & FI_WRITE) != 0 || !can_wait_by(attributes->wait_obj)) {
    return -FI_ENOSYS;
  }
  *result = (new EventQueue(fabric, context))->handle();
  return 0;
}

EventQueue::EventQueue(Fabric& fabric, void* context)
    : Object(FI_CLASS_EQ, context), fabric_(fabric) {
  static constinit auto table = table_of<fi_ops_eq>([](fi_ops_eq& ops) {
    const auto nothing = [](auto... /*unused*/) -> ssize_t { return -FI_EAGAIN; };
    ops.read = nothing;
    ops.readerr = nothing;
    ops.sread = [](fid_eq* /*self*/, std::uint32_t* /*event*/, void* /*buffer*/,
                   std::size_t /*size*/, int timeout, std::uint64_t /*flags*/) -> ssize_t {
      ::poll(nullptr, 0, timeout);
      return -FI_EAGAIN;
    };
    ops.write = [](auto... /*unused*/) -> ssize_t { return -FI_ENOSYS; };
    ops.strerror = [](fid_eq* /*self*/, int number, auto... /*unused*/) {
      return fi_strerror(number);
    };
  });
  handle()->ops = &table;
}

}  // namespace railyard::ofi
