#pragma once

#include <memory>
#include <optional>

#include "base/codec.hpp"
#include "base/immovable.hpp"
#include "path_cache/port_info.hpp"

namespace railyard::path_cache {

/// A port's umad device, open for talking to the SA. The kernel reassembles long answers.
class Umad : Immovable {
 public:
  struct ReceivedMad {
    Buffer storage;
    Bytes mad;
    std::uint16_t from_lid;
    /// Whether this is a request of this port's own, which the kernel has given up on.
    bool returned;
  };

  /// `port` is one that `list_ports` gave.
  static Result<std::unique_ptr<Umad>> open(const PortInfo& port);
  explicit Umad(int descriptor) : descriptor_(descriptor) {}
  ~Umad();

  /// Only one process can have a port's Reports. Returns false if another has them.
  bool claim_reports();
  /// The kernel lets an answer through for as long as `timeout`.
  Status ask(const PortInfo& port, Bytes request, Duration timeout);
  void answer(const ReceivedMad& request, Bytes answer);
  /// `try_again()` if nothing comes within `wait`. Any other error means that the device has gone.
  Result<ReceivedMad> receive(Duration wait = {});

 private:
  int descriptor_;
  int agent_ = -1;
};

}  // namespace railyard::path_cache
