#include "dist_c10d/embedding.h"
#include "dist_c10d/observe.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "extension.h"

namespace dist_c10d::python {
namespace {

void run_signal_handlers() {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) throw py::error_already_set();
}

/// Raises it on the main thread, at the next point where a signal's handler could.
void raise_later(const py::error_already_set& error) {
  const auto raise = [](void* pending) {
    const auto value = py::reinterpret_steal<py::object>(static_cast<PyObject*>(pending));
    PyErr_SetObject(py::type::of(value).ptr(), value.ptr());
    return -1;
  };
  Py_AddPendingCall(raise, error.value().inc_ref().ptr());
}

void translate_interrupt(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const embedding::Interrupt& interrupt) {
    std::rethrow_exception(interrupt.cause);  // The next translator restores it.
  }
}

py::object wrap(ProcessGroup handle) { return to_python(bindings::to_value(std::move(handle))); }
ProcessGroup unwrap(py::handle group) { return bindings::to_handle(from_python(group)); }

py::object new_handle(const std::string& name, bool is_inert) {
  return wrap(is_inert ? ProcessGroup::inert(name) : ProcessGroup(name));
}

/// In words, since torch.compile would make variables of numbers that differ between handles.
py::tuple fields_of(py::handle object) {
  const ProcessGroup handle = unwrap(object);
  return py::make_tuple(handle.name(), std::to_string(handle.expected_rank()),
                        std::to_string(handle.expected_size()), handle.is_inert(),
                        std::to_string(handle.shard_set()));
}

py::object dry_run(const py::function& calls) {
  py::object result;
  embedding::dry_run([&] { result = calls(); });
  return result;
}

/// The handle's name, if that means the same just now. Otherwise what it is given.
py::object name_if_equivalent(const py::object& group) {
  if (group.is_none()) return group;
  try {
    const ProcessGroup handle = unwrap(group);
    get_name_of_process_group(handle);
    return handle.shard_set() == 0 ? py::str(handle.name()) : group;
  } catch (const bindings::WrongType&) {
    return group;
  } catch (const Error&) {
    return group;
  }
}

py::cpp_function add_hook(const std::string& group, py::function fn) {
  const auto remove =
      on_completion(group, [fn = share_across_threads(std::move(fn))](const CompletedCall& call) {
        const py::gil_scoped_acquire gil;
        try {
          (*fn)(call.name, call.number, call.bytes, call.duration, call.error);
        } catch (const py::error_already_set& error) {
          // KeyboardInterrupt and SystemExit are meant for the program.
          if (error.matches(PyExc_Exception)) throw;
          raise_later(error);
        }
      });
  return py::cpp_function(remove);
}

py::object keep_place(const std::string& name, py::handle group, const py::function& attempt) {
  ProcessGroup handle;
  try {
    handle = unwrap(group);
  } catch (const bindings::WrongType&) {
    return attempt();
  }
  py::object result;
  {
    const py::gil_scoped_release released;
    embedding::keep_place(name.c_str(), handle, [&] {
      const py::gil_scoped_acquire gil;
      result = attempt();
    });
  }
  return result;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  embedding::set_interrupt_check(run_signal_handlers);
  py::register_exception_translator(translate_interrupt);

  module.def("prepare_for_exit", embedding::prepare_for_exit, WithoutGil());
  module.def("new_handle", new_handle, py::arg("name"), py::arg("is_inert") = false);
  module.def(
      "handle_with_members", [](std::string name, int rank, const std::vector<int>& members) {
        return wrap(ProcessGroup(std::move(name), rank, std::ssize(members)).with_members(members));
      });
  module.def("handle_from_state", [](const std::vector<std::string>& state) {
    return wrap(ProcessGroup::from_state(state));
  });
  module.def("fields_of", fields_of);
  module.def("dry_run", dry_run);
  module.def("name_if_equivalent", name_if_equivalent);
  module.def("keep_place", keep_place);
  module.def("on_completion", add_hook);
  module.def("dump_trace", dump_trace, WithoutGil());
  py::class_<LocalJob>(module, "LocalJob")
      .def(py::init<int64_t, const std::string&>())
      .def("run_rank", &LocalJob::run_rank, WithoutGil())
      .def("abort", &LocalJob::abort, WithoutGil())
      .def("rethrow_first_error", &LocalJob::rethrow_first_error);
  bind_values(module);
  bind_functions(module);
  bind_files(module);
  bind_interop(module);
}

}  // namespace dist_c10d::python
