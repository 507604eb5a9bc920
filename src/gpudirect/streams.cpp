// The library's own streams.

#include <deque>
#include <vector>

#include "base/log.hpp"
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
    CUresult result = CUDA_ERROR_NOT_READY;
    for (int attempt = 0; attempt < attempts && result != CUDA_SUCCESS; ++attempt) {
      result = driver().cuStreamSynchronize(stream_.get());
    }
    if (result != CUDA_SUCCESS && !std::exchange(warned_, true)) {
      log(LogLevel::warning, "{}", check(result, "wait for copies of GPU memory").error().detail());
    }
  }

 private:
  CUcontext context_;
  Stream stream_;
  std::deque<Event> ends_;
  std::vector<Event> spare_;
  bool warned_ = false;
};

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

}  // namespace railyard::cuda
