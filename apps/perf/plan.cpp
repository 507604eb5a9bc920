#include "perf/plan.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace railyard::perf {
namespace {

constexpr std::size_t bytes_in_flight = 128 * mib;

bool within(std::uint32_t count, std::uint32_t most) { return count >= 1 && count <= most; }

}  // namespace

Status Plan::check() const {
  if (test > Test::pages || op > Op::get) {
    return fail(Errc::incompatible, "this railyardd lacks the test or operation; upgrade it");
  }
  if (!within(pages, test == Test::pages ? max_pages : 1) || !within(depth, max_depth) ||
      !within(burst, max_burst)) {
    return fail(Errc::bad_config, "the page count, the depth or the burst is out of range");
  }
  if (size > max_message_size / pages) {
    return fail(Errc::bad_config, "one operation moves at most {}; lower --size{}",
                format_size(max_message_size), pages > 1 ? " or --pages" : "");
  }
  if (test == Test::pages && op == Op::call) {
    return fail(Errc::bad_config, "a call takes no list of pages; use --op send, put or get");
  }
  if (burst > 1 && (op != Op::send || test == Test::lat || test == Test::pages)) {
    return fail(Errc::bad_config, "--burst goes only with rate or bw, and --op send");
  }
  return {};
}

Plan Plan::fitted() const {
  Plan plan = *this;
  const std::size_t room = bytes_in_flight / std::max<std::size_t>(bytes(), 1);
  plan.depth = static_cast<std::uint32_t>(std::clamp<std::size_t>(room, 1, depth));
  plan.burst = plain_sends() ? burst : 1;
  return plan;
}

}  // namespace railyard::perf
