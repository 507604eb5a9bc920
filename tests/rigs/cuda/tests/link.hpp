// Two connected queue pairs under tools/vnic, on devices 0 and 1. Each kind of device defines it.
#pragma once

#include <memory>

#include <infiniband/verbs.h>

namespace cuda_stand_in::test {

class Link {
 public:
  enum class Outcome : std::uint8_t { ok, local_protection, remote_access, other };

  Link();
  ~Link();

  [[nodiscard]] ibv_pd* pd(int side) const;
  /// Registered memory of the host.
  [[nodiscard]] ibv_mr* host(int side) const;
  [[nodiscard]] bool can_write() const;
  /// Side 0 is the requester. A send goes to a receive that is posted at `remote`.
  [[nodiscard]] Outcome transfer(ibv_wr_opcode opcode, ibv_sge local, ibv_sge remote) const;

 private:
  struct Ends;
  std::unique_ptr<Ends> ends_;
};

}  // namespace cuda_stand_in::test
