// Another process on the fabric. It reads an Address, makes an address handle for it, posts
// receives and writes its own Address. Then it makes no verbs call until its input ends.
#include <unistd.h>

#include <iostream>

#include "tests/endpoint.hpp"

int main() try {
  vnic::test::Endpoint endpoint({.memory = 16 << 20});
  vnic::test::Address address{};
  if (read(STDIN_FILENO, &address, sizeof address) != sizeof address) {
    return 1;
  }
  endpoint.aim_at(address);
  endpoint.receive(endpoint.setup.depth);
  address = endpoint.address();
  if (write(STDOUT_FILENO, &address, sizeof address) != sizeof address) {
    return 1;
  }
  return static_cast<int>(read(STDIN_FILENO, &address, 1));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
