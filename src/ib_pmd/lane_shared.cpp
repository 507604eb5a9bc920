#include "ib_pmd/lane_shared.hpp"

#include "base/random.hpp"

namespace railyard::ib {

std::uint32_t next_token() {
  constexpr std::uint32_t odd_stride = 0x9e37'79b1;
  static std::atomic<std::uint32_t> count = random_value<std::uint32_t>();
  return count++ * odd_stride * (token_flags + 1);
}

QpRef make_qp_ref(std::shared_ptr<ConnectedQp> qp,
                  Function<void(std::shared_ptr<ConnectedQp>)> on_stopped) {
  ConnectedQp* const address = qp.get();
  // The deleter lasts as long as weak pointers do, so it lets go of the queue pair by hand.
  return {address, [kept = std::move(qp), then = std::move(on_stopped)](ConnectedQp*) mutable {
            const auto last = std::move(kept);
            last->stop();
            if (then) {
              then(last);
            }
          }};
}

void LaneShared::abandon() {
  if (out && !out->pair().is_shared()) {
    out->stop();
  }
  abandoned = true;
  waker->wake();
}

}  // namespace railyard::ib
