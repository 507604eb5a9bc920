#include "ib_pmd/tie.hpp"

#include "base/random.hpp"

namespace railyard::ib {

std::uint32_t next_token() {
  constexpr std::uint32_t odd_stride = 0x9e37'79b1;
  static std::atomic<std::uint32_t> count = random_value<std::uint32_t>();
  return count++ * odd_stride * (token_flags + 1);
}

Share share(std::shared_ptr<Link> link, Function<void(std::shared_ptr<Link>)> on_stopped) {
  Link* const address = link.get();
  // The deleter itself lasts as long as weak pointers do, so it lets go of the link by hand.
  return {address, [kept = std::move(link), then = std::move(on_stopped)](Link*) mutable {
            const auto last = std::move(kept);
            last->stop();
            if (then) {
              then(last);
            }
          }};
}

void Tie::abandon() {
  if (out && !out->pair().is_shared()) {
    out->stop();
  }
  abandoned = true;
  bell->ring();
}

}  // namespace railyard::ib
