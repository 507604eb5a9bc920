#include "driver.hpp"

#include <pthread.h>

namespace cuda_stand_in {

Driver& Driver::get() {
  static auto* const driver = new Driver;
  return *driver;
}

std::vector<Context*>& Driver::context_stack() {
  // A thread_local vector would be gone before the program's static destructors run.
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    pthread_key_create(&made,
                       [](void* stack) { delete static_cast<std::vector<Context*>*>(stack); });
    return made;
  }();
  if (!pthread_getspecific(key)) {
    pthread_setspecific(key, new std::vector<Context*>);
  }
  return *static_cast<std::vector<Context*>*>(pthread_getspecific(key));
}

Driver::Driver() {
  for (int device = 0; Context & context : contexts) {
    context.device = device++;
    context.legacy = std::make_shared<Stream>(Stream{&context, Stream::Kind::legacy});
  }
  pthread_atfork(nullptr, nullptr, [] { get().forked = get().initialised; });
}

void Driver::enter(std::string_view function) {
  running = function.substr(0, function.find('_'));
  ++counters[std::string(running)];
  require(initialised || running == "cuInit", CUDA_ERROR_NOT_INITIALIZED);
  const bool unsafe = running == "cuEventQuery" || running == "cuStreamSynchronize" ||
                      running.starts_with("cuMemHostAlloc") || running.starts_with("cuMemAlloc") ||
                      running.starts_with("cuMemFree");
  insist(!settings.capturing || !unsafe || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
         CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it has ruined another thread's graph capture");
  const auto error = static_cast<CUresult>(settings.failure_of(running));
  require(error == CUDA_SUCCESS, error);
}

void Driver::note_misuse(const char* what) {
  ++counters["misuse"];
  std::fprintf(stderr, "cuda stand-in: misuse in %s: %s\n", std::string(running).c_str(), what);
}

void Driver::insist(bool condition, CUresult error, const char* what) {
  if (!condition) {
    note_misuse(what);
    throw Refusal{error};
  }
}

Context& Driver::context_of(CUdevice device) {
  require(device >= 0 && device < settings.gpus, CUDA_ERROR_INVALID_DEVICE);
  return contexts.at(static_cast<std::size_t>(device));
}

Context& Driver::current() {
  const auto& stack = context_stack();
  insist(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
  insist(stack.back()->retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
  return *stack.back();
}

std::shared_ptr<Stream> Driver::stream(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) {
    return current().legacy;
  }
  if (handle == CU_STREAM_PER_THREAD) {
    const auto made = std::make_shared<Stream>(Stream{&current(), Stream::Kind::blocking});
    return current().per_thread.try_emplace(std::this_thread::get_id(), made).first->second;
  }
  insist(streams.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such stream");
  return streams.at(handle);
}

Event& Driver::event(CUevent handle) {
  insist(events.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such event");
  return events.at(handle);
}

}  // namespace cuda_stand_in
