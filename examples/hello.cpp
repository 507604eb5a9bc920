// A server and a client in one process. Options choose the rail: try `--net 'tcp0(lo)'`.

#include <cstdlib>
#include <iostream>

#include <railyard/railyard.hpp>

namespace {

constexpr railyard::HandlerId greet = 1;

template <class T>
T check(railyard::Result<T> result) {
  if (!result) {
    std::cerr << "hello: " << result.error().message() << '\n';
    std::exit(1);
  }
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

}  // namespace

int main(int argc, char** argv) {
  auto server = check(railyard::Node::start(argc, argv));
  check(server.launch([](const railyard::Worker& worker) {
    worker.on_call(greet, [](const railyard::Message& request, railyard::Responder responder) {
      const std::string answer = "hello, " + std::string(request.text());
      check(responder.reply(railyard::as_bytes(answer)));
    });
  }));

  auto client = check(railyard::Node::start(argc, argv));
  const auto worker = check(client.attach());
  const auto session = check(worker.connect(server.address()));
  const auto reply = check(session.call_and_wait(greet, railyard::as_bytes("world")));
  std::cout << reply.text() << " (over " << session.info().driver << ")\n";
}
