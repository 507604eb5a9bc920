#pragma once

// The eight modelled devices of the driver's own tests.

#include "efa_pmd/nic.hpp"
#include "efa_pmd/rail.hpp"
#include "pmd/conformance.hpp"
#include "support/model.hpp"

namespace railyard::test {

inline Driver between(std::string_view connector, std::string_view acceptor) {
  return {.open_rails = efa::open_rails,
          .connector_net = fmt::format("efa0({})", connector),
          .acceptor_net = fmt::format("efa0({})", acceptor),
          .slow = true};
}

inline std::shared_ptr<const efa::Nic> nic(std::size_t index) {
  return efa::find_nics().nics.at(index);
}

}  // namespace railyard::test
