// A build without cuda.h has this file in place of the rest of the folder.

#include <dlfcn.h>

#include "gpudirect/cuda.hpp"

namespace railyard::cuda {
namespace {

Error not_built() {
  return {Errc::no_device,
          "this build has no CUDA support; install the CUDA toolkit and build with -Dcuda=enabled"};
}

}  // namespace

Result<std::unique_ptr<DeviceProvider>> make_provider(Load load) {
  const bool wanted =
      load == Load::always || ::dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  return wanted ? not_built() : Error(Errc::try_again);
}
Result<Precondition> after_stream(void* /*stream*/) { return not_built(); }
Result<Precondition> after_event(void* /*event*/) { return not_built(); }

}  // namespace railyard::cuda
