// port_event_probe GID PORT: fills the cache of GID, and then tells it of an event on PORT as a
// rail would; the simulator has no verbs to do that. Prints how many tables it had asked for by
// then.

#include <fmt/core.h>

#include "config/settings.hpp"
#include "path_cache/cache.hpp"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a failure ends it
  using namespace railyard;
  if (argc != 3) {
    return 2;
  }
  const Gid source = Gid::parse(argv[1]).value();
  const auto loop = EventLoop::create().value();
  path_cache::Cache cache(*loop, apply_settings({}).value().paths);
  const auto port = [&] { return cache.control({.with_records = false}).value().ports.at(0); };
  const auto settle = [&] {
    const Deadline deadline = after(std::chrono::minutes(1));
    do {
      loop->run_once(std::chrono::milliseconds(10));
    } while (port().refreshing && Clock::now() < deadline);
  };
  std::ignore = cache.directory()->find(source, source, any_pkey);
  settle();
  cache.directory()->on_port_event(argv[2]);
  settle();
  fmt::print("{}\n", port().table_queries);
}
