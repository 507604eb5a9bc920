// random_api FIRST_SEED ROUNDS: uses the public API at random, from several threads, over shared
// memory and TCP, and holds it to a model of memory and messages. Each round prints its seed first.
// A seed fixes the settings and each thread's dice, but not how the threads interleave.

#include <future>
#include <string>

#include "soak/protocol.hpp"
#include "soak/random/round.hpp"

int main(int argc, char** argv) try {
  using namespace railyard;
  constexpr auto patience = std::chrono::minutes(2);
  soak::require(argc == 3, "usage: random_api FIRST_SEED ROUNDS");
  const std::uint64_t first = std::stoull(argv[1]);
  const std::uint64_t rounds = std::stoull(argv[2]);
  for (std::uint64_t seed = first; seed - first < rounds; ++seed) {
    auto round = std::async(std::launch::async, soak::play_round, seed);
    soak::require(round.wait_for(patience) == std::future_status::ready, "the round hangs");
    round.get();
  }
} catch (const std::exception& error) {
  railyard::soak::give_up(error.what());
}
