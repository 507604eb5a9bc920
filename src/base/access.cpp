#include "base/access.hpp"

namespace railyard::detail {

void Reference::retain(Target* target) noexcept {
  target->references.fetch_add(1, std::memory_order_relaxed);
}

void Reference::release(Target* target) noexcept {
  if (target->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    delete target;
  }
}

}  // namespace railyard::detail
