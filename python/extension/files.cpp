// What `load` needs.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/utils/pybind.h>

#include "dist_c10d/embedding.h"
#include "dist_c10d/package.h"
#include "dist_c10d/saved_file.h"
#include "extension.h"

namespace dist_c10d::python {
namespace {

using Renames = std::map<std::string, std::string>;

/// Checks the handles of an exported program too.
SavedFile::Kind kind_of(const std::string& source, std::optional<std::string_view> contents,
                        const Renames& renames) {
  SavedFile saved;
  while_loading(source, [&] {
    saved = examine(source, contents);
    if (saved.kind != SavedFile::Kind::ExportedProgram) return;
    for (const ProcessGroup& handle : saved.groups) bind_to_live_group(handle, renames);
  });
  return saved.kind;
}

py::object load_with_live_groups(const std::string& source, const Renames& renames,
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
  while_loading(source, [&] { bindings::load_with_live_groups(renames, in_python); });
  return model;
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
                       const std::string& model_name) {
        const py::gil_scoped_release released;
        return load_package(path,
                            {groups, static_cast<c10::DeviceIndex>(device_index), model_name});
      }))
      .def("run", &Package::run, WithoutGil())
      .def("metadata", &Package::metadata)
      .def("call_spec", [](const Package& self) { return self.loader().get_call_spec(); });
}

}  // namespace dist_c10d::python
