#pragma once

// The extension module `railyard._core`, whose interface is in _core.pyi. The package checks the
// arguments first, and `Result::value` raises `railyard.Error`.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <railyard/railyard.hpp>

#include "gil.hpp"

namespace railyard::python {

void bind_buffers(nb::module_& module);
void bind_errors(nb::module_& module);
void bind_handlers(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_node(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_session(nb::module_& module);
void bind_tags(nb::module_& module);

inline Bytes bytes_of(const nb::bytes& object) {
  return {static_cast<const std::byte*>(object.data()), object.size()};
}

inline nb::bytes to_python(Bytes bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// Text may come from a peer, or hold a path, and so need not be UTF-8.
inline nb::object to_python(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

/// Converts a reading of `time.monotonic`, which is the library's clock too.
inline Deadline deadline_at(double seconds) {
  const std::chrono::duration<double> time(seconds);
  return time < no_deadline.time_since_epoch() / 2
             ? Deadline(std::chrono::duration_cast<Duration>(time))
             : no_deadline;
}

}  // namespace railyard::python
