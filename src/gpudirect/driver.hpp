#pragma once

// libcuda, found at run time, and owners of what it hands out.

#include <cuda.h>

#include <memory>

#include "base/immovable.hpp"
#include "gpudirect/cuda.hpp"

// cuda.h maps most of these names to versioned ones, in members and in calls alike.
// clang-format off
#define RAILYARD_CUDA_CALLS(CALL)                                                                 \
  CALL(cuInit) CALL(cuGetErrorName)                                                               \
  CALL(cuDeviceGetCount) CALL(cuDeviceGet) CALL(cuDeviceGetAttribute) CALL(cuDeviceGetPCIBusId)   \
  CALL(cuDevicePrimaryCtxRetain) CALL(cuDevicePrimaryCtxRelease)                                  \
  CALL(cuDevicePrimaryCtxGetState) CALL(cuCtxGetCurrent) CALL(cuCtxGetDevice)                     \
  CALL(cuCtxPushCurrent) CALL(cuCtxPopCurrent) CALL(cuCtxGetFlags) CALL(cuCtxSetFlags)            \
  CALL(cuPointerGetAttributes) CALL(cuPointerSetAttribute) CALL(cuMemGetAddressRange)             \
  CALL(cuMemAlloc) CALL(cuMemFree) CALL(cuMemHostAlloc) CALL(cuMemFreeHost) CALL(cuMemcpyAsync)   \
  CALL(cuStreamCreate) CALL(cuStreamDestroy) CALL(cuStreamSynchronize) CALL(cuStreamGetCtx)       \
  CALL(cuEventCreate) CALL(cuEventDestroy) CALL(cuEventRecord) CALL(cuEventQuery)                 \
  CALL(cuMemGetHandleForAddressRange) CALL(cuFlushGPUDirectRDMAWrites)                            \
  CALL(cuThreadExchangeStreamCaptureMode) CALL(cuStreamIsCapturing)                               \
  CALL(cuIpcGetMemHandle) CALL(cuIpcOpenMemHandle) CALL(cuIpcCloseMemHandle)
// clang-format on

namespace railyard::cuda {

struct Driver {
#define RAILYARD_DECLARE(call) decltype(&::call) call;  // NOLINT(bugprone-macro-parentheses)
  RAILYARD_CUDA_CALLS(RAILYARD_DECLARE)
#undef RAILYARD_DECLARE
};

/// Once it has succeeded, `driver` may be used for the rest of the process's life.
Status load_driver(Load load);
const Driver& driver();

/// Turns `CUDA_ERROR_NOT_READY` into "try again", and other failures into "cannot ACTION: ...".
Status check(CUresult result, std::string_view action, Errc code = Errc::mapping_failed);

inline CUdeviceptr address_of(const std::byte* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline std::byte* pointer_to(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

/// Relaxes the thread's capture mode for a scope. Otherwise a query or a wait would fail, and ruin
/// a graph that any thread is capturing.
class RelaxedCaptureMode : Immovable {
 public:
  RelaxedCaptureMode() : set_(driver().cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  ~RelaxedCaptureMode() {
    if (set_) {
      driver().cuThreadExchangeStreamCaptureMode(&mode_);
    }
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool set_;
};

/// Makes a context current for a scope, and leaves the thread's own as it was.
class ScopedContext : Immovable {
 public:
  explicit ScopedContext(CUcontext context) : pushed_(driver().cuCtxPushCurrent(context)) {}
  ~ScopedContext() {
    if (CUcontext popped = nullptr; pushed_ == CUDA_SUCCESS) {
      driver().cuCtxPopCurrent(&popped);
    }
  }

  /// Makes the call, unless it would go to the wrong context.
  template <class Call, class... Arguments>
  CUresult call(Call Driver::* function, Arguments... arguments) const {
    return pushed_ != CUDA_SUCCESS ? pushed_ : (driver().*function)(arguments...);
  }

 private:
  RelaxedCaptureMode relaxed_;
  CUresult pushed_;
};

struct Destroy {
  void operator()(CUevent event) const { driver().cuEventDestroy(event); }
  void operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
};
using Event = std::unique_ptr<CUevent_st, Destroy>;
using Stream = std::unique_ptr<CUstream_st, Destroy>;

/// Makes `event` stand for the work now in `stream`, creating it if need be.
Status record(const ScopedContext& context, Event& event, CUstream stream);

Result<std::unique_ptr<DeviceQueue>> open_queue(CUcontext context);

}  // namespace railyard::cuda
