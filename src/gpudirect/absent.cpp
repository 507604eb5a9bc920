// In place of the rest, in a build without cuda.h.

#include "gpudirect/cuda.hpp"

namespace railyard::cuda {
namespace {

Error not_built() {
  return {Errc::no_device,
          "this build has no CUDA support; install the CUDA toolkit and build with -Dcuda=enabled"};
}

}  // namespace

Result<std::unique_ptr<DeviceProvider>> make_provider(Load /*load*/) { return not_built(); }
Result<Precondition> after_stream(void* /*stream*/) { return not_built(); }
Result<Precondition> after_event(void* /*event*/) { return not_built(); }

}  // namespace railyard::cuda
