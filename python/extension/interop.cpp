#include "dist_c10d/interop.h"

#include <torch/csrc/utils/pybind.h>

#include "dist_c10d/setup.h"
#include "extension.h"

namespace dist_c10d::python {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// The C++ half of a Python subclass loses its overrides if the Python half goes, so the result
/// keeps the object.
TorchGroup to_torch_group(const py::object& object) {
  if (py::isinstance<c10d::ProcessGroup>(object)) {
    return {object.cast<c10::intrusive_ptr<c10d::ProcessGroup>>(), share_across_threads(object)};
  }
  if (py::isinstance<c10d::Backend>(object)) {
    return {object.cast<c10::intrusive_ptr<c10d::Backend>>(), share_across_threads(object)};
  }
  throw InvalidArgument("expected a c10d backend or process group, not ",
                        std::string(py::repr(object)));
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

void init_on_store(const std::string& backend, const std::string& init_method, int64_t timeout_ms,
                   int64_t size, int64_t rank, const StorePtr& store, const std::string& name) {
  init_process_group(
      {backend, init_method, Duration(timeout_ms), size, rank, adopt_store(store), name});
}

}  // namespace

void bind_interop(py::module_& module) {
  module.def("register_backend", register_factory);
  module.def("adopt", adopt_group);
  module.def("init_on_store", init_on_store, WithoutGil());
  module.def("to_torch", [](const std::string& name) { return to_torch(name); }, WithoutGil());
  module.def("new_torch_backend", new_torch_backend, WithoutGil());
}

}  // namespace dist_c10d::python
