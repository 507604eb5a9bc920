// The calls on streams and events.
#include <thread>

#include "driver.hpp"

namespace cuda_stand_in {
namespace {

/// The graph is captured in a blocking stream of the first GPU.
bool joins_capture(const Driver& driver, const Stream& stream) {
  return driver.settings.capturing && stream.kind == Stream::Kind::legacy &&
         stream.context->device == 0;
}

/// For new work, which needs a current context even where the stream has its own.
std::shared_ptr<Stream> working_stream(Driver& driver, CUstream handle) {
  driver.current();
  auto stream = driver.stream(handle);
  stream->context->check();
  driver.insist(!joins_capture(driver, *stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                "it has ruined another thread's graph capture");
  return stream;
}

Mark end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->queue.empty() ? 0 : stream->queue.back().number};
}

CUresult query(Driver& driver, const Context& context, const Mark& mark) {
  driver.scheduler.on_query();
  context.check();
  return mark.passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    Context& context = driver.current();
    require(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING);
    *handle = reinterpret_cast<CUstream>(driver.new_handle());
    driver.streams[*handle] = std::make_shared<Stream>(
        Stream{&context,
               flags == CU_STREAM_DEFAULT ? Stream::Kind::blocking : Stream::Kind::non_blocking});
  });
}

// Its work goes on.
CUresult cuStreamDestroy(CUstream handle) {
  return call(__func__, [&](Driver& driver) {
    driver.insist(driver.streams.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE, "no such stream");
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call(__func__, [&](Driver& driver) {
    *context = reinterpret_cast<CUcontext>(driver.stream(handle)->context);
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return call(__func__, [&](Driver& driver) {
    const auto stream = driver.stream(handle);
    return query(driver, *stream->context, end_of(stream));
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&](Driver&) { std::swap(*mode, capture_mode); });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, [&](Driver& driver) {
    require(!joins_capture(driver, *driver.stream(handle)), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call(__func__, [&](Driver& driver) {
    const auto stream = driver.stream(handle);
    driver.scheduler.wait(driver.scheduler.add(stream, {}));
    stream->context->check();
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    require(flags == 0);
    driver.scheduler.add(working_stream(driver, stream),
                         {[mark = driver.event(event).mark] { return mark.passed(); }});
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return call(__func__, [&](Driver& driver) {
    require(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ,
            CUDA_ERROR_NOT_SUPPORTED);
    const auto pieces = driver.memory.pieces(address, sizeof value);
    require(!pieces.empty() && address % sizeof value == 0);
    require(pieces[0].allocation->kind == Kind::pinned, CUDA_ERROR_NOT_SUPPORTED);
    const auto reached = [=, memory = pieces[0].allocation] {
      const cuuint32_t now =
          memory->gone ? value : std::atomic_ref(*reinterpret_cast<cuuint32_t*>(address)).load();
      return flags == CU_STREAM_WAIT_VALUE_EQ ? now == value
                                              : static_cast<std::int32_t>(now - value) >= 0;
    };
    driver.scheduler.add(working_stream(driver, stream), {.may_run = reached, .is_kernel = true});
  });
}

// It has a thread of its own, because it may block, and must run though nobody asks.
CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  return call(__func__, [&](Driver& driver) {
    const auto stream = working_stream(driver, handle);
    const auto returned = std::make_shared<bool>(false);
    const Mark turn = driver.scheduler.add(stream, {});
    driver.scheduler.add(stream, {[returned] { return *returned; }});
    std::thread([=, &driver] {
      std::unique_lock lock(driver.mutex);
      driver.scheduler.wait(turn);
      lock.unlock();
      function(argument);
      lock.lock();
      *returned = true;
    }).detach();
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  return call(__func__, [&](Driver& driver) {
    Context& context = driver.current();
    *handle = reinterpret_cast<CUevent>(driver.new_handle());
    driver.events.emplace(*handle, Event{&context});
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return call(__func__, [&](Driver& driver) {
    driver.insist(driver.events.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE, "no such event");
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return call(__func__, [&](Driver& driver) {
    const auto stream = working_stream(driver, stream_handle);
    Event& event = driver.event(handle);
    driver.insist(event.context == stream->context, CUDA_ERROR_INVALID_HANDLE,
                  "the event and the stream are of different contexts");
    event.mark = driver.scheduler.add(stream, {});
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call(__func__, [&](Driver& driver) {
    const Event& event = driver.event(handle);
    return query(driver, *event.context, event.mark);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call(__func__, [&](Driver& driver) {
    const Event event = driver.event(handle);
    driver.scheduler.wait(event.mark);
    event.context->check();
  });
}

}  // extern "C"
}  // namespace cuda_stand_in
