// Every handle in a file passes through __setstate__, wherever it lies: in an attribute, in a
// container, or frozen into a graph. So they are collected there, and no walk can miss one.
#include "dist_c10d/load.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/serialization/import.h>

#include <utility>

#include "bindings/process_group_nccl.h"
#include "dist_c10d/embedding.h"
#include "torchbind/unpickled.h"

namespace dist_c10d {
namespace {

using Handles = std::vector<c10::intrusive_ptr<torchbind::Bound<ProcessGroup>>>;

thread_local Handles* unpickled = nullptr;

Handles collect_handles(const std::function<void()>& load) {
  Handles handles;
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(unpickled, &handles)] { unpickled = outer; });
  load();
  return handles;
}

bool is_pt2(SavedFile::Kind kind) {
  return kind == SavedFile::Kind::Package || kind == SavedFile::Kind::ExportedProgram;
}

}  // namespace

void torchbind::note_unpickled(const c10::intrusive_ptr<Bound<ProcessGroup>>& handle) {
  if (unpickled != nullptr) unpickled->push_back(handle);
}

void embedding::load_checked(const std::string& source, std::optional<std::string_view> contents,
                             const std::map<std::string, std::string>& renames,
                             const std::function<void()>& load) {
  while_loading(source, [&] {
    const SavedFile::Kind kind = examine(source, contents).kind;
    if (is_pt2(kind)) {
      throw InvalidArgument("it is ", to_string(kind),
                            ", not a TorchScript model; load_package opens a compiled one");
    }
  });
  load_examined(source, renames, load);
}

void embedding::load_examined(const std::string& source,
                              const std::map<std::string, std::string>& renames,
                              const std::function<void()>& load) {
  while_loading(source, [&] {
    for (const auto& holder : collect_handles(load)) {
      holder->value = bind_to_live_group(holder->value, renames);
      const bool is_nccl =
          dynamic_cast<torchbind::Holder<bindings::NcclGroup>*>(holder.get()) != nullptr;
      if (is_nccl && !holder->value.is_inert()) bindings::check_is_nccl(holder->value);
    }
  });
}

torch::jit::Module load(const std::string& path, const LoadOptions& options) {
  torch::jit::Module module;
  embedding::load_checked(path, std::nullopt, options.groups,
                          [&] { module = torch::jit::load(expand_home(path), options.device); });
  rename_bare_groups(module, options.groups);
  return module;
}

SavedFile inspect(const std::string& path) {
  SavedFile saved;
  while_loading(path, [&] {
    saved = examine(path);
    if (is_pt2(saved.kind)) return;
    for (const auto& holder :
         collect_handles([&] { torch::jit::load(expand_home(path), c10::kCPU); }))
      saved.groups.push_back(holder->value);
  });
  return saved;
}

}  // namespace dist_c10d
