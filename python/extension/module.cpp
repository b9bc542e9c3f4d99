#include "dist_c10d/embedding.h"
#include "dist_c10d/observe.h"
#include "dist_c10d/run_local.h"
#include "objects.h"

namespace dist_c10d::python {
namespace {

void run_signal_handlers() {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void translate_interrupt(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const embedding::Interrupt& interrupt) {
    std::rethrow_exception(interrupt.cause);  // The next translator restores it.
  }
}

py::object new_handle(const std::string& name, bool is_inert) {
  return std::get<Wrapping<ProcessGroup>>(wrappings())
      .wrap(is_inert ? ProcessGroup::inert(name) : ProcessGroup(name));
}

py::cpp_function add_hook(const std::string& group, py::function fn) {
  const auto remove =
      on_completion(group, [fn = share_across_threads(std::move(fn))](const CompletedCall& call) {
        const py::gil_scoped_acquire gil;
        (*fn)(call.name, call.number, call.bytes, call.duration, call.error);
      });
  return py::cpp_function(remove);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  embedding::set_interrupt_check(run_signal_handlers);
  py::register_exception_translator(translate_interrupt);

  module.def("prepare_for_exit", embedding::prepare_for_exit, WithoutGil());
  module.def("new_handle", new_handle, py::arg("name"), py::arg("is_inert") = false);
  module.def("on_completion", add_hook);
  module.def("dump_trace", dump_trace, WithoutGil());
  py::class_<LocalJob>(module, "LocalJob")
      .def(py::init<int64_t, const std::string&>())
      .def("run_rank", &LocalJob::run_rank, WithoutGil())
      .def("abort", &LocalJob::abort, WithoutGil())
      .def("rethrow_first_error", &LocalJob::rethrow_first_error);
  bind_objects(module);
  bind_definitions(module);
  bind_interop(module);
}

}  // namespace dist_c10d::python
