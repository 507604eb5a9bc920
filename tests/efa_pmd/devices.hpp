#pragma once

// The eight modelled devices of the driver's own tests.

#include "efa_pmd/nic.hpp"
#include "efa_pmd/rail.hpp"
#include "pmd/conformance.hpp"
#include "support/model.hpp"
#include "support/variable.hpp"

namespace railyard::test {

/// What the model was given as `--generation`.
inline std::string generation() { return variable("RAILYARD_TEST_EFA_GENERATION"); }
inline bool has_rdma() { return generation() != "send"; }

inline Driver between(std::string_view connector, std::string_view acceptor) {
  return {.open_rails = efa::open_rails,
          .connector_net = fmt::format("efa0({})", connector),
          .acceptor_net = fmt::format("efa0({})", acceptor),
          .features = has_rdma() ? rdma_features : Features{.lossless = true},
          .slow = true};
}

inline std::shared_ptr<const efa::Nic> nic(std::size_t index) {
  return efa::find_nics().nics.at(index);
}

}  // namespace railyard::test
