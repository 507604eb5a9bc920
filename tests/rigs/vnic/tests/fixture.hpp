// The tests run on host 0 of a fabric, which has two devices. meson.build gives its options.
#pragma once

#include <sys/types.h>

#include <algorithm>

#include <gtest/gtest.h>

#include "tests/endpoint.hpp"
#include "tests/tool.hpp"

namespace vnic::test {

/// peer.cpp, in a process of its own.
class Peer {
 public:
  Peer(const std::string& options, const Address& partner);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  /// By SIGKILL.
  ~Peer();

  void stop() const;

  Address address{};

 private:
  pid_t process_ = 0;
  int socket_ = -1;
};

class Cut {
 public:
  explicit Cut(int device) : name_("efa_" + std::to_string(device)) { tool("--cut " + name_); }
  Cut(const Cut&) = delete;
  Cut& operator=(const Cut&) = delete;
  ~Cut() { tool("--restore " + name_); }

 private:
  std::string name_;
};

/// An endpoint on each device, aimed at each other.
class Pair : public testing::Test {
 protected:
  Pair() {
    near.aim_at(far.address());
    far.aim_at(near.address());
  }

  /// Sends a burst, and returns the order in which it arrived.
  std::vector<std::uint32_t> arrivals(std::uint32_t count);
  /// Whether the first `size` bytes are as an endpoint's memory begins.
  static bool has_pattern(const Endpoint& endpoint, std::size_t size);

  Endpoint near{{.device = 0}};
  Endpoint far{{.device = 1}};
};

}  // namespace vnic::test
