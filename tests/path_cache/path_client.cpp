// A node that uses only the public path cache. It takes a node's options, prints `ready`, and then
// answers each line of its input with one line: a word for each path, as SLID>DLID, or `miss`.
//
//   find SOURCE DESTINATION PKEY COUNT   looks up that many times
//   fail SOURCE DESTINATION PKEY COUNT   the same, and reports each path as failed
//   list SOURCE DESTINATION 0 1          iterates

#include <iostream>
#include <thread>

#include <railyard/railyard.hpp>

namespace {

using namespace railyard;

void print(const PathRecord& path) { std::cout << path.slid << '>' << path.dlid << ' '; }

Status look_up(const PathCache& cache, const std::string& verb, const Gid& source,
               const Gid& destination, std::uint16_t pkey) {
  if (verb == "list") {
    return cache.for_each(source, destination, print);
  }
  const auto path = cache.find(source, destination, pkey);
  if (!path) {
    return path.error();
  }
  if (verb == "fail") {
    cache.report_failure(*path);
  }
  print(*path);
  return {};
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a bad line ends it
  const auto node = Node::start(argc, argv);
  if (!node) {
    std::cerr << node.error().message() << '\n';
    return 1;
  }
  std::cout << "ready\n" << std::flush;
  std::string verb;
  std::string source;
  std::string destination;
  std::uint16_t pkey = 0;
  for (unsigned count = 0; std::cin >> verb >> source >> destination >> pkey >> count;) {
    const Deadline deadline = after(std::chrono::minutes(1));
    while (count != 0 && Clock::now() < deadline) {
      const Status found = look_up(node->path_cache(), verb, Gid::parse(source).value(),
                                   Gid::parse(destination).value(), pkey);
      if (found.try_again()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        continue;
      }
      std::cout << (found ? "" : "miss ");
      --count;
    }
    std::cout << '\n' << std::flush;
  }
}
