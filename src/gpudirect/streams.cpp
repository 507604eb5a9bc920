// The library's own streams, and ordering after the application's.

#include <deque>
#include <vector>

#include "gpudirect/driver.hpp"

namespace railyard::cuda {
namespace {

class Queue final : public DeviceQueue {
 public:
  Queue(CUcontext context, Stream stream) : context_(context), stream_(std::move(stream)) {}

  Status start(std::span<const DeviceCopy> batch) override {
    const ScopedContext context(context_);
    for (const DeviceCopy& copy : batch) {
      const CUresult result = context.call(&Driver::cuMemcpyAsync, address_of(copy.to),
                                           address_of(copy.from), copy.size, stream_.get());
      if (result != CUDA_SUCCESS) {
        return check(result, "copy GPU memory");
      }
    }
    if (spare_.empty()) {
      spare_.emplace_back();
    }
    Status recorded = record(context, spare_.back(), stream_.get());
    if (recorded) {
      ends_.push_back(std::move(spare_.back()));
      spare_.pop_back();
    }
    return recorded;
  }

  Status take_oldest() override {
    const RelaxedCaptureMode relaxed;
    Status status = check(driver().cuEventQuery(ends_.front().get()), "copy GPU memory");
    if (!status.try_again()) {
      spare_.push_back(std::move(ends_.front()));
      ends_.pop_front();
    }
    return status;
  }

  void wait() override {
    // A copy's own error shows in its batch. If it is the call that failed, the copies go on.
    constexpr int attempts = 3;
    const RelaxedCaptureMode relaxed;
    for (int attempt = 0; attempt < attempts; ++attempt) {
      if (driver().cuStreamSynchronize(stream_.get()) == CUDA_SUCCESS) {
        return;
      }
    }
  }

 private:
  CUcontext context_;
  Stream stream_;
  std::deque<Event> ends_;
  std::vector<Event> spare_;
};

Status has_happened(CUevent event) {
  const RelaxedCaptureMode relaxed;
  return check(driver().cuEventQuery(event), "wait for a CUDA event");
}

}  // namespace

Result<std::unique_ptr<DeviceQueue>> open_queue(CUcontext context) {
  CUstream stream = nullptr;
  // The stream is non-blocking, or its copies would wait for the application's kernels on the
  // default stream.
  const CUresult result = ScopedContext(context).call(&Driver::cuStreamCreate, &stream,
                                                      unsigned{CU_STREAM_NON_BLOCKING});
  if (result != CUDA_SUCCESS) {
    return check(result, "create a CUDA stream").error();
  }
  return std::make_unique<Queue>(context, Stream(stream));
}

Result<Precondition> after_stream(void* stream) {
  CUcontext context = nullptr;
  Event event;
  Status status = load_driver(Load::always);
  if (status) {
    status = check(driver().cuStreamGetCtx(static_cast<CUstream>(stream), &context),
                   "find the context of a CUDA stream", Errc::invalid_argument);
  }
  if (status) {
    status = record(ScopedContext(context), event, static_cast<CUstream>(stream));
  }
  if (!status) {
    return status.error();
  }
  return Precondition([event = std::move(event)] { return has_happened(event.get()); });
}

Result<Precondition> after_event(void* event) {
  if (const Status loaded = load_driver(Load::always); !loaded) {
    return loaded.error();
  }
  return Precondition([event] { return has_happened(static_cast<CUevent>(event)); });
}

}  // namespace railyard::cuda
