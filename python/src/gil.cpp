#include "gil.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace railyard::python {
namespace {

std::atomic<bool> shut_out = false;
/// Counts the threads that may have missed `shut_out`, and do not have the GIL yet.
std::atomic<unsigned> entering = 0;
thread_local unsigned callback_depth = 0;
thread_local bool is_polling = false;
thread_local std::exception_ptr escaped;

/// One more claim on a thread's Python state, which goes with the last.
struct KeptThreadState {
  KeptThreadState() { PyGILState_Ensure(); }
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;
  ~KeptThreadState() {
    if (const WithGil gil; gil) {
      PyGILState_Release(PyGILState_LOCKED);
    }
  }
};

}  // namespace

// Inlined into a destructor, it could not count on the unwinder to run its own.
[[gnu::noinline]] void run_or_park(const Function<void()>& code) {
  struct Parking {
    bool returned = false;
    ~Parking() {
      while (!returned) {  // NOLINT(bugprone-infinite-loop): until the process ends
        ::pause();
      }
    }
  } parking;
  code();
  parking.returned = true;
}

WithGil::WithGil() {
  ++entering;
  if (!shut_out) {
    made_state_ = PyGILState_GetThisThreadState() == nullptr;
    before_ = PyGILState_Ensure();
    held_ = true;
    callback_depth += before_ == PyGILState_UNLOCKED ? 1 : 0;
  }
  --entering;
}

WithGil::~WithGil() {
  if (held_) {
    run_or_park([this] { PyGILState_Release(before_); });
    callback_depth -= before_ == PyGILState_UNLOCKED ? 1 : 0;
  }
}

void WithGil::keep_thread_state() const {
  if (made_state_) {  // The state of one of Python's own threads is Python's to end.
    static thread_local const KeptThreadState kept;
  }
}

WithoutGil::~WithoutGil() {
  run_or_park([this] { PyEval_RestoreThread(state_); });
}

Reference::~Reference() {
  if (object_ == nullptr) {
    return;
  }
  if (const WithGil gil; gil) {
    run_or_park([this] { Py_DECREF(object_); });
  }
}

void poll_until(const Worker& worker, Deadline deadline,
                const Function<bool(std::size_t)>& is_done) {
  {
    const WithoutGil released;
    is_polling = true;
    while (!is_done(worker.poll_or_sleep(deadline)) && !escaped && Clock::now() < deadline) {
    }
    is_polling = false;
  }
  if (escaped) {
    std::rethrow_exception(std::exchange(escaped, nullptr));
  }
}

void pass_on_exception(PyObject* handler) {
  if (is_polling && !escaped) {
    escaped = std::make_exception_ptr(nb::python_error());
  } else {
    PyErr_WriteUnraisable(handler);
  }
}

bool in_callback() { return callback_depth != 0; }

void shut_out_threads() {
  shut_out = true;
  const WithoutGil released;
  while (entering != 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace railyard::python
