#include "bindings.hpp"

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind declares it
NB_MODULE(_core, module) {
  using namespace railyard::python;
  // Daemon threads and `Reference` keep objects past the interpreter's exit.
  nb::set_leak_warnings(false);
  module.attr("version") = RAILYARD_VERSION;
  module.attr("small_message_size") = railyard::small_message_size;
  module.def("in_callback", in_callback);
  module.def("shut_out_threads", shut_out_threads);

  bind_errors(module);
  bind_buffers(module);
  bind_operations(module);
  bind_memory(module);
  bind_session(module);
  bind_handlers(module);
  bind_tags(module);
  bind_node(module);
}
