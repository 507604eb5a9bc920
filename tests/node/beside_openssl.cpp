// An application that has its own use for OpenSSL, and whose nodes outlive `main`.

#include <sys/wait.h>

#include <cstdlib>
#include <iostream>
#include <optional>

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

#include <railyard/railyard.hpp>

#include "support/expect.hpp"

namespace {

using namespace railyard;
using test::must;

// These are made before OpenSSL registers its exit handler, and so are destroyed after it has run.
std::optional<Node> server;
std::optional<Node> client;

void require(bool promise, const char* what) {
  if (!promise) {
    throw std::runtime_error(what);
  }
}

Node start() {
  Config config;
  must(config.set("key", "a key for the tests alone"));
  must(config.set("keepalive", "1ms"));  // The slow paths are then seldom outside OpenSSL for long.
  must(config.set("peer-timeout", "5m"));
  must(config.set("connect-timeout", "1m"));
  return must(Node::start(config));
}

void fork_a_user_of_openssl() {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    std::exit(::EVP_MD_fetch(nullptr, "SHA256", "-fips") != nullptr ? 0 : 1);
  }
  int status = -1;
  require(::waitpid(child, &status, 0) == child && status == 0, "a child could not use OpenSSL");
}

}  // namespace

int main() try {
  require(std::atexit([] { ::usleep(100'000); }) == 0, "the nodes would not outlast OpenSSL");
  ::OPENSSL_init_ssl(OPENSSL_INIT_LOAD_CONFIG, nullptr);
  ::ERR_clear_error();
  ERR_raise(ERR_LIB_USER, 42);
  server = start();
  client = start();
  must(client->discover(server->address()));
  must(start().discover(server->address()));
  require(ERR_GET_REASON(::ERR_get_error()) == 42 && ::ERR_get_error() == 0,
          "the queue of errors has changed");
  require(::EVP_MD_fetch(nullptr, "SHA256", nullptr) == nullptr,
          "the application's configuration is not in force");
  for (int count = 0; count < 10; ++count) {
    fork_a_user_of_openssl();
  }
  must(client->discover(server->address()));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
