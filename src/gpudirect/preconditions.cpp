// Ordering after the application's streams and events.

#include <algorithm>
#include <vector>

#include "base/errors.hpp"
#include "gpudirect/asking.hpp"
#include "gpudirect/driver.hpp"

namespace railyard::cuda {
namespace {

/// The work that was in a stream of one context. An error counts only if that work is wanted.
struct Mark {
  std::string device;
  Result<Event> end;
};

Status has_happened(CUevent event) {
  const RelaxedCaptureMode relaxed;
  return check(driver().cuEventQuery(event), "wait for a CUDA event");
}

Result<Event> end_of(CUstream stream, CUcontext owner) {
  const ScopedContext context(owner);
  // An event would ruin the capture, even one in the legacy stream while a blocking stream
  // captures.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult asked = context.call(&Driver::cuStreamIsCapturing, stream, &capture);
  if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    return fail(Errc::invalid_argument,
                "cannot wait for a CUDA stream during a graph's capture; end the capture first");
  }
  Event event;
  const Status recorded = record(context, event, stream);
  return recorded ? Result<Event>(std::move(event)) : recorded.error();
}

/// Marks the stream in a GPU's primary context, unless that is not in use and so has no work.
CUresult mark_primary(CUstream stream, CUdevice device, CUcontext except, std::vector<Mark>& marks,
                      const std::string& name) {
  unsigned flags = 0;
  int active = 0;
  CUcontext primary = nullptr;
  CUresult result = driver().cuDevicePrimaryCtxGetState(device, &flags, &active);
  if (result == CUDA_SUCCESS && active != 0) {
    result = driver().cuDevicePrimaryCtxRetain(&primary, device);
  }
  if (result != CUDA_SUCCESS || active == 0) {
    return result;
  }
  if (primary != except) {
    marks.push_back({name, end_of(stream, primary)});
  }
  return driver().cuDevicePrimaryCtxRelease(device);
}

/// Every context has its own default streams. Which of them is meant shows only with the operation,
/// and by then they may hold later work, so all are marked now.
Result<std::vector<Mark>> mark_on_every_gpu(CUstream stream) {
  int count = 0;
  CUcontext current = nullptr;
  CUdevice current_device = CU_DEVICE_INVALID;
  CUresult result = driver().cuDeviceGetCount(&count);
  if (result == CUDA_SUCCESS) {
    result = driver().cuCtxGetCurrent(&current);
  }
  if (result == CUDA_SUCCESS && current != nullptr) {
    result = driver().cuCtxGetDevice(&current_device);
  }
  std::vector<Mark> marks;
  for (int ordinal = 0; ordinal < count && result == CUDA_SUCCESS; ++ordinal) {
    const std::string name = fmt::format("{}:{}", provider_name, ordinal);
    CUdevice device = 0;
    result = driver().cuDeviceGet(&device, ordinal);
    if (result == CUDA_SUCCESS) {
      result = mark_primary(stream, device, current, marks, name);
    }
    if (result == CUDA_SUCCESS && device == current_device) {
      marks.push_back({name, end_of(stream, current)});  // It need not be the primary context.
    }
  }
  if (result != CUDA_SUCCESS) {
    return check(result, "find CUDA's default streams", Errc::invalid_argument).error();
  }
  return marks;
}

/// Keeps the marks of the buffers' GPUs. If there are none, any GPU may be filling the buffers.
void choose_by_buffers(std::vector<Mark>& marks) {
  const Asking::Devices devices = Asking::devices();
  const auto is_elsewhere = [&](const Mark& mark) { return !devices.contains(mark.device); };
  if (!std::ranges::all_of(marks, is_elsewhere)) {
    std::erase_if(marks, is_elsewhere);
  }
}

Result<Precondition> after_default_stream(CUstream stream) {
  auto marked = mark_on_every_gpu(stream);
  if (!marked) {
    return marked.error();
  }
  return Precondition([marks = std::move(*marked), chosen = false]() mutable -> Status {
    if (!std::exchange(chosen, true) && marks.size() > 1) {
      choose_by_buffers(marks);
    }
    for (const Mark& mark : marks) {
      if (Status passed = mark.end ? has_happened(mark.end->get()) : mark.end.error(); !passed) {
        return passed;
      }
    }
    return {};
  });
}

}  // namespace

Result<Precondition> after_stream(void* stream) {
  if (const Status loaded = load_driver(Load::always); !loaded) {
    return loaded.error();
  }
  auto* const handle = static_cast<CUstream>(stream);
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    return after_default_stream(handle);
  }
  CUcontext context = nullptr;
  const Status found = check(driver().cuStreamGetCtx(handle, &context),
                             "find the context of a CUDA stream", Errc::invalid_argument);
  auto end = found ? end_of(handle, context) : found.error();
  if (!end) {
    return end.error();
  }
  return Precondition([event = std::move(*end)] { return has_happened(event.get()); });
}

Result<Precondition> after_event(void* event) {
  if (const Status loaded = load_driver(Load::always); !loaded) {
    return loaded.error();
  }
  return Precondition([event] { return has_happened(static_cast<CUevent>(event)); });
}

}  // namespace railyard::cuda
