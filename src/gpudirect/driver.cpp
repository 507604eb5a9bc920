#include "gpudirect/driver.hpp"

#include <dlfcn.h>

#include <mutex>

#include "base/errors.hpp"

namespace railyard::cuda {
namespace {

Driver calls;

Status find_calls(void* library) {
  const char* missing = nullptr;
  const auto find = [&]<class Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(::dlsym(library, name));
    missing = call == nullptr ? name : missing;
  };
#define RAILYARD_NAME_OF(call) #call
#define RAILYARD_FIND(call) find(calls.call, RAILYARD_NAME_OF(call));
  RAILYARD_CUDA_CALLS(RAILYARD_FIND)
#undef RAILYARD_FIND
#undef RAILYARD_NAME_OF
  return missing == nullptr
             ? Status()
             : fail(Errc::no_device, "{} has no {}; install a driver for CUDA 12.1 or later",
                    library_name, missing);
}

}  // namespace

Status load_driver(Load load) {
  static std::mutex mutex;
  static std::optional<Status> found;
  const std::lock_guard lock(mutex);
  if (!found) {
    void* const library =
        ::dlopen(library_name, RTLD_NOW | (load == Load::always ? 0 : RTLD_NOLOAD));
    if (library == nullptr) {
      const char* const cause = ::dlerror();
      return load == Load::if_loaded
                 ? Error(Errc::try_again)
                 : fail(Errc::no_device,
                        "there is no NVIDIA driver ({}); install it, or use host memory", cause);
    }
    found = find_calls(library);
  }
  return *found;
}

const Driver& driver() { return calls; }

Status check(CUresult result, std::string_view action, Errc code) {
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) {
    return result == CUDA_SUCCESS ? Status() : Status(Errc::try_again);
  }
  const char* name = nullptr;
  calls.cuGetErrorName(result, &name);
  const bool full = result == CUDA_ERROR_OUT_OF_MEMORY;
  return fail(
      code, "cannot {}: {} ({}); {}", action, name != nullptr ? name : "unknown error",
      static_cast<int>(result),
      full ? "free some memory" : "check `nvidia-smi`, and that the memory has not been freed");
}

Status record(const ScopedContext& context, Event& event, CUstream stream) {
  if (CUevent made = nullptr; !event) {
    const CUresult result =
        context.call(&Driver::cuEventCreate, &made, unsigned{CU_EVENT_DISABLE_TIMING});
    if (result != CUDA_SUCCESS) {
      return check(result, "create a CUDA event");
    }
    event.reset(made);
  }
  return check(context.call(&Driver::cuEventRecord, event.get(), stream), "record a CUDA event");
}

}  // namespace railyard::cuda
