#pragma once

#include "operation.hpp"

namespace railyard::python {

/// One Python object's handle on a session.
struct SessionHandle {
  Session session;
  std::shared_ptr<Unreported> unreported = std::make_shared<Unreported>();

  /// Starts the operation that `submit` submits to this session.
  void start(Operation& operation, const Function<Result<OperationId>(Finisher)>& submit) const;
};

}  // namespace railyard::python
