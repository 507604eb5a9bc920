// One end of a session that is idle until a test says otherwise. Its first line of input is an
// address to connect to, or empty; it sends each further line, and prints what it receives.

#include <iostream>
#include <mutex>
#include <string>

#include <railyard/railyard.hpp>

using namespace railyard;

int main(int argc, char** argv) {
  std::mutex mutex;
  Session latest;
  const auto print = [&mutex](std::string_view line) {
    const std::lock_guard lock(mutex);
    std::cout << line << '\n' << std::flush;
  };
  auto node = Node::start(argc, argv);
  const Status launched = !node ? node.error() : node->launch([&](const Worker& worker) {
    worker.on_message(1, [&](const Message& message) { print(message.text()); });
    worker.on_session([&](const Session& session, SessionEvent event) {
      if (const std::lock_guard lock(mutex); event == SessionEvent::up) {
        latest = session;
      }
      print(event == SessionEvent::up ? "up" : "down");
    });
  });
  if (!launched) {
    std::cerr << launched.error().message() << '\n';
    return 1;
  }
  print(node->address());
  std::string line;
  std::getline(std::cin, line);
  const auto dialled = line.empty() ? Session() : node->worker(0).connect(line);
  while (dialled && std::getline(std::cin, line)) {
    const std::lock_guard lock(mutex);
    if (!latest.send(1, as_bytes(line))) {
      return 1;
    }
  }
  return dialled ? 0 : 1;
}
