// Turns the library's errors into `railyard.Error`.

#include "bindings.hpp"

namespace railyard::python {
namespace {

std::string_view name_of(Outcome outcome) {
  switch (outcome) {
    case Outcome::not_delivered:
      return "not_delivered";
    case Outcome::unknown:
      return "unknown";
    case Outcome::delivered:
      return "delivered";
    default:
      return "none";
  }
}

void translate(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadResultAccess& failure) {
    const Error& error = failure.error();
    const nb::tuple arguments = nb::make_tuple(to_python(error.detail()), to_string(error.code()),
                                               name_of(error.outcome()), error.application_code());
    run_or_park([&] { PyErr_SetObject(static_cast<PyObject*>(error_type), arguments.ptr()); });
  }
}

}  // namespace

void bind_errors(nb::module_& /*module*/) {
  nb::object error_type = nb::module_::import_("railyard._errors").attr("Error");
  nb::register_exception_translator(translate, error_type.release().ptr());
}

}  // namespace railyard::python
