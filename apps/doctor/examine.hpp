#pragma once

#include <optional>
#include <string>

#include <railyard/config.hpp>

#include "doctor/facts.hpp"
#include "doctor/matrix.hpp"

namespace railyard::doctor {

struct Request {
  Config config;
  /// Whether the configuration file could be read.
  Status loaded;
  std::string peer;  ///< may be empty
  std::optional<unsigned> peer_worker;
};

struct Examination {
  Facts facts;
  /// Nothing if no peer was given.
  std::optional<Matrix> matrix;
};

/// Gathers every fact, with a node of its own if one starts. Once in a process, before any thread.
Examination examine(const Request& request);

}  // namespace railyard::doctor
