#include "dist_c10d/interop.h"

#include <torch/csrc/utils/pybind.h>

#include "dist_c10d/all_gather_start.h"
#include "dist_c10d/torch_backend.h"
#include "extension.h"

namespace dist_c10d::python {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

TorchGroup cast_to_torch_group(const py::object& object) {
  if (py::isinstance<c10d::ProcessGroup>(object))
    return object.cast<c10::intrusive_ptr<c10d::ProcessGroup>>();
  if (py::isinstance<c10d::Backend>(object))
    return object.cast<c10::intrusive_ptr<c10d::Backend>>();
  throw InvalidArgument("expected a c10d backend or process group, not ",
                        std::string(py::repr(object)));
}

/// Not every method that a Python subclass overrides is seen from C++, so these go through Python.
/// That also keeps the object alive, without which it would lose all its overrides.
TorchGroup to_torch_group(const py::object& object) {
  TorchGroup group = cast_to_torch_group(object);
  group.rank = object.attr("rank")().cast<int>();
  group.size = object.attr("size")().cast<int>();
  const auto shared = share_across_threads(object);
  group.name = [shared] {
    const py::gil_scoped_acquire gil;
    return shared->attr("name")().cast<std::string>();
  };
  group.shutdown = [shared] {
    const py::gil_scoped_acquire gil;
    shared->attr("shutdown")();
  };
  return group;
}

void register_factory(const std::string& name, py::function factory) {
  register_backend(name, [factory = share_across_threads(std::move(factory))](
                             const StorePtr& store, int rank, int size, Duration timeout) {
    const py::gil_scoped_acquire gil;
    return to_torch_group((*factory)(store, rank, size, timeout));
  });
}

void adopt_group(const py::object& group, const std::string& name, const std::vector<int>& ranks) {
  const TorchGroup adopted = to_torch_group(group);
  const py::gil_scoped_release released;
  adopt(adopted, name, ranks);
}

py::object as_our_store(const py::object& store) {
  return to_python(
      bindings::to_value(adopt_store(store.cast<StorePtr>(), share_across_threads(store))));
}

void init_over(int64_t rank, int64_t size, const py::function& all_gather,
               const std::string& backend, int64_t timeout_ms, const std::string& name) {
  const auto in_python = [&](const void* own, void* all, size_t bytes) {
    const py::gil_scoped_acquire gil;
    const auto gathered =
        all_gather(py::bytes(static_cast<const char*>(own), bytes)).cast<std::string>();
    if (gathered.size() != bytes * size)
      throw InvalidArgument("the communicator's allgather gave the wrong length");
    gathered.copy(static_cast<char*>(all), gathered.size());
  };
  const py::gil_scoped_release released;
  init_from_all_gather(rank, size, in_python, {backend, Duration(timeout_ms), name});
}

c10::intrusive_ptr<c10d::ProcessGroup> new_torch_group(
    const c10::intrusive_ptr<c10d::Backend>& backend, const std::vector<c10::Device>& devices,
    const StorePtr& store, std::optional<c10::Device> bound_device) {
  return c10::make_intrusive<TorchProcessGroup>(backend, devices, store, bound_device);
}

/// Gives our errors the subclasses of DistError that programs catch.
void translate_failure(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    if (error.kind() < ErrorKind::Mismatch) throw;
    const char* type =
        error.kind() == ErrorKind::StoreError ? "DistStoreError" : "DistBackendError";
    py::set_error(py::module_::import("torch.distributed").attr(type),
                  error.what_without_backtrace());
  }
}

}  // namespace

void bind_interop(py::module_& module) {
  py::module_::import("torch.distributed");  // For the base class.
  py::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "TorchBackend")
      // What torch.distributed asks of a backend that can split, in a process that is left out.
      .def("perform_nocolor_split", [](const TorchBackend&, const py::object& /*device*/) {});
  module.def("register_backend", register_factory);
  module.def("adopt", adopt_group);
  module.def("adopt_store", as_our_store);
  module.def("init_from_all_gather", init_over);
  module.def("to_torch", [](const std::string& name) { return to_torch(name); }, WithoutGil());
  module.def("new_torch_backend", new_torch_backend, WithoutGil());
  module.def("new_torch_group", new_torch_group);
  py::register_exception_translator(translate_failure);
}

}  // namespace dist_c10d::python
