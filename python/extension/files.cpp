// What `load` and `load_sharded` need.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include "dist_c10d/embedding.h"
#include "dist_c10d/package.h"
#include "dist_c10d/saved_file.h"
#include "dist_c10d/sharded.h"
#include "extension.h"

namespace dist_c10d::python {
namespace {

using Renames = std::map<std::string, std::string>;

/// Checks the handles of an exported program too.
SavedFile::Kind kind_of(const std::string& source, std::optional<std::string_view> contents,
                        const Renames& renames, bool creates) {
  SavedFile saved;
  while_loading(source, [&] {
    saved = examine(source, contents);
    if (saved.kind == SavedFile::Kind::ExportedProgram)
      bind_to_live_groups(saved.groups, renames, creates);
  });
  return saved.kind;
}

py::object load_with_live_groups(const std::string& source, const Renames& renames, bool creates,
                                 const py::function& load) {
  py::object model;
  const auto in_python = [&] {
    try {
      model = load();
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception)) throw;
      throw embedding::Interrupt{std::current_exception()};
    }
  };
  while_loading(source, [&] { bindings::load_with_live_groups(renames, creates, in_python); });
  return model;
}

/// The pickled states of the handles in the `.pt2` at `path`, or else of those that `load` reads.
std::vector<std::vector<std::string>> states_in(const std::string& path,
                                                const std::function<void()>& load) {
  SavedFile saved;
  while_loading(path, [&] { saved = examine(path); });
  if (saved.kind == SavedFile::Kind::TorchScript) saved.groups = bindings::handles_loaded_by(load);
  return c10::fmap(saved.groups, [](const ProcessGroup& handle) { return handle.state(); });
}

py::object run_method(const ShardedModel& model, const std::string& name, const py::args& args,
                      const py::kwargs& kwargs) {
  const c10::FunctionSchema& schema = model.interface().methods.at(name);
  torch::jit::Stack stack = torch::jit::createStackForSchema(schema, args, kwargs, std::nullopt);
  c10::IValue result;
  {
    const py::gil_scoped_release released;
    result = model.run_method(name, std::move(stack));
  }
  return torch::jit::toPyObject(std::move(result));
}

/// As `Package::run`.
Tensors run_packages(const ShardedModel& model, const Tensors& inputs) {
  const c10::IValue result = model.forward({inputs.begin(), inputs.end()});
  if (result.isTensor()) return {result.toTensor()};
  return c10::fmap(result.toTupleRef().elements(), [](const auto& x) { return x.toTensor(); });
}

void bind_shard_sets(py::module_& module) {
  module.def("states_in", states_in);
  py::class_<ShardedModel>(module, "ShardedModel")
      .def(py::init([](const std::string& folder, const std::string& address, int64_t local_ranks,
                       int64_t timeout_ms) {
        const py::gil_scoped_release released;
        return load_sharded(folder, {address, local_ranks, Duration(timeout_ms)});
      }))
      .def("run_method", run_method)
      .def("run", run_packages, WithoutGil())
      .def("reset", &ShardedModel::reset, WithoutGil())
      .def("close", &ShardedModel::close, WithoutGil())
      .def("size", &ShardedModel::size)
      .def("has_state", &ShardedModel::has_state)
      .def("has_method",
           [](const ShardedModel& self, const std::string& name) {
             return self.interface().methods.contains(name);
           })
      .def("metadata", [](const ShardedModel& self) { return self.interface().metadata; })
      .def("call_spec", [](const ShardedModel& self) { return self.interface().call_spec; });
}

}  // namespace

void bind_files(py::module_& module) {
  py::enum_<SavedFile::Kind>(module, "FileKind")
      .value("TorchScript", SavedFile::Kind::TorchScript)
      .value("ExportedProgram", SavedFile::Kind::ExportedProgram)
      .value("Package", SavedFile::Kind::Package)
      .value("Other", SavedFile::Kind::Other);
  module.def("examine", kind_of, WithoutGil());
  module.def("load_with_live_groups", load_with_live_groups);
  py::class_<Package>(module, "Package")
      .def(py::init([](const std::string& path, const Renames& groups, int device_index,
                       const std::string& model_name, bool creates) {
        const py::gil_scoped_release released;
        return load_package(
            path, {groups, static_cast<c10::DeviceIndex>(device_index), model_name, creates});
      }))
      .def("run", &Package::run, WithoutGil())
      .def("metadata", &Package::metadata)
      .def("call_spec", [](const Package& self) { return self.loader().get_call_spec(); });
  bind_shard_sets(module);
}

}  // namespace dist_c10d::python
