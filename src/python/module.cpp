#include <cstdlib>
#include <string_view>

#include "python/bindings.h"
#include "shunter/error.h"

namespace nb = nanobind;

namespace shunter {
namespace {

/// Messages quote paths and damaged files, so they may hold bytes that are not UTF-8.
template <typename Kind>
void raise_in_python(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Kind& error) {
    const std::string_view bytes = error.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

/// The kind that is bound last is tried first, so a base class must come before those derived from it.
template <typename Kind>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle base) {
  const nb::exception<Kind> type(module, name, base);
  nb::register_exception_translator(raise_in_python<Kind>, type.ptr());
  return type.ptr();
}

}  // namespace
}  // namespace shunter

NB_MODULE(_core, module) {
  // A daemon thread may still hold an engine when the interpreter exits.
  nb::set_leak_warnings(false);

  const nb::handle error = shunter::bind_error<shunter::Error>(module, "Error", PyExc_RuntimeError);
  shunter::bind_error<shunter::InvalidInput>(module, "InvalidInput", error);
  shunter::bind_error<shunter::Overloaded>(module, "Overloaded", error);
  shunter::bind_log(module);
  module.def("quick_exit", [](int status) { std::quick_exit(status); });
  shunter::bind_records(module);
  shunter::bind_engine(module);
  shunter::bind_model_info(module);
  shunter::bind_quantize(module);
  shunter::bind_eval(module);
  shunter::bind_bench(module);
  shunter::bind_simulation(module);
  shunter::bind_probes(module);
  shunter::bind_cluster(module);
  shunter::bind_transfer(module);
  shunter::bind_ep(module);
}
