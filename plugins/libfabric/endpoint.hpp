#pragma once

#include <rdma/fi_endpoint.h>

#include "atomics.hpp"
#include "receives.hpp"
#include "rma.hpp"
#include "sends.hpp"

namespace railyard::ofi {

/// A reliable datagram endpoint. It is a node of its own with one detached worker, so that its name
/// is a plain socket address, and its tags are matched apart from every other endpoint's.
class Endpoint : public Object<Endpoint, fid_ep> {
 public:
  static int open(Domain& domain, fi_info* info, fid_ep** result, void* context);
  ~Endpoint();

  int bind(fid* other, std::uint64_t flags);
  int control(int command, void* argument);

  ssize_t post(const Send& send) noexcept;
  ssize_t post(const Receive& receive) noexcept;
  ssize_t post(const Transfer& transfer) noexcept;
  ssize_t post(const AtomicRequest& atomic) noexcept;

  // These need the lock.
  Peers& peers() { return peers_; }
  Rma& rma() { return rma_; }

  /// The flags of the calls that take none.
  const std::uint64_t default_transmit_flags;
  const std::uint64_t default_receive_flags;

 private:
  Endpoint(Domain& domain, const fi_info& info, Node node, const Address& name, void* context);

  template <class Body>
  ssize_t on_worker(const Body& body) noexcept;
  ssize_t cancel(const void* context);
  int get_name(void* name, std::size_t* size) const;
  int get_option(int level, int option, void* value, std::size_t* size);
  int set_option(int level, int option, const void* value, std::size_t size);
  void log_traffic() const;

  Use<Domain> domain_;
  const std::uint64_t caps_;
  const Address name_;
  bool is_enabled_ = false;
  Node node_;
  const Worker worker_;
  Completions completions_;
  Peers peers_{worker_, name_, completions_};
  Receives receives_{worker_, peers_, completions_, caps_};
  Rma rma_{*domain_, node_, worker_, peers_, completions_};
};

}  // namespace railyard::ofi
