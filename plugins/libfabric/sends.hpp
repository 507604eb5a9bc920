#pragma once

#include "peers.hpp"

namespace railyard::ofi {

/// A tagged or untagged message to send.
struct Send {
  Operation operation;
  Bytes payload;
  fi_addr_t to = FI_ADDR_UNSPEC;
  std::uint64_t tag = 0;
  std::uint64_t data = 0;
};

/// Only the worker's thread may call it. `on_host` promises that the payload is no device's.
ssize_t start_send(const Send& send, const Worker& worker, Peers& peers, bool on_host);

}  // namespace railyard::ofi
