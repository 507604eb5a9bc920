#pragma once

// How threads take and give up the GIL, up to and past the interpreter's exit.

#include <nanobind/nanobind.h>

#include <railyard/worker.hpp>

namespace railyard::python {

namespace nb = nanobind;

/// Runs C code that may wait for the GIL, and must not throw. An exiting interpreter answers such a
/// wait with `pthread_exit`, whose unwinding through C++ would abort the process. The thread then
/// sleeps here for good instead.
void run_or_park(const Function<void()>& code);

/// Holds the GIL on any thread, even one that has it already. It is false after `shut_out_threads`.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

  explicit operator bool() const noexcept { return held_; }
  /// Keeps this thread's Python state until the thread ends. Making one for each handler would cost
  /// more than the rest of a call, and would lose the values of `threading.local`.
  void keep_thread_state() const;

 private:
  bool held_ = false;
  bool made_state_ = false;
  PyGILState_STATE before_ = PyGILState_LOCKED;
};

/// Lets other threads run Python.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// Owns a Python object, and may be destroyed on any thread. It leaks after `shut_out_threads`.
class Reference {
 public:
  Reference() = default;
  explicit Reference(nb::handle object) : object_(object.inc_ref().ptr()) {}
  Reference(Reference&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Reference& operator=(Reference other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Reference();

  [[nodiscard]] PyObject* get() const noexcept { return object_; }

 private:
  PyObject* object_ = nullptr;
};

/// Polls without the GIL, until `is_done` or the deadline, and at least once. A signal may raise
/// its exception inside a handler, so what escapes one is raised from here.
void poll_until(const Worker& worker, Deadline deadline,
                const Function<bool(std::size_t work)>& is_done);
/// Disposes of the exception that has escaped a handler.
void pass_on_exception(PyObject* handler);

/// Whether the library has called the Python that this thread runs.
bool in_callback();
/// Keeps the library's threads out of the interpreter, which is about to be taken apart.
void shut_out_threads();

}  // namespace railyard::python
