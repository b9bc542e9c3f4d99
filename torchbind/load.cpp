// Every handle in a file passes through __setstate__, wherever it lies: in an attribute, in a
// container, or frozen into a graph. So they are collected there, and no walk can miss one.
#include "dist_c10d/load.h"

#include <c10/util/ScopeExit.h>
#include <caffe2/serialize/file_adapter.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>
#include <iomanip>
#include <utility>

#include "bindings/process_group_nccl.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/setup.h"
#include "torchbind/checksums.h"
#include "torchbind/unpickled.h"

namespace dist_c10d {
namespace {

using Handles = std::vector<c10::intrusive_ptr<torchbind::Bound<ProcessGroup>>>;

thread_local Handles* unpickled = nullptr;

std::shared_ptr<caffe2::serialize::ReadAdapterInterface> open_file(
    const std::string& path, std::optional<std::string_view> contents) {
  using namespace caffe2::serialize;
  if (contents) return std::make_shared<MemoryReadAdapter>(contents->data(), contents->size());
  // Asked before opening it, which for a FIFO waits for a writer.
  const auto status = std::filesystem::status(path);
  if (exists(status) && !is_regular_file(status)) throw InvalidArgument("it is not a regular file");
  return std::make_shared<FileAdapter>(path);
}

Handles collect_handles(const std::function<void()>& load) {
  Handles handles;
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(unpickled, &handles)] { unpickled = outer; });
  try {
    load();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string reason = message_of(error);
    throw InvalidArgument("it cannot be read as a TorchScript model: ",
                          reason.substr(0, reason.find("\nAt:")));
  }
  return handles;
}

}  // namespace

void torchbind::note_unpickled(const c10::intrusive_ptr<Bound<ProcessGroup>>& handle) {
  if (unpickled != nullptr) unpickled->push_back(handle);
}

void embedding::load_checked(const std::string& source, std::optional<std::string_view> contents,
                             const std::map<std::string, std::string>& renames,
                             const std::function<void()>& load) {
  try {
    const Handles handles = collect_handles([&] {
      torchbind::verify_checksums(open_file(source, contents));
      load();
    });
    for (const auto& holder : handles) {
      ProcessGroup& handle = holder->value;
      if (const auto renamed = renames.find(handle.name()); renamed != renames.end()) {
        std::vector<std::string> state = handle.state();
        state[0] = renamed->second;
        handle = ProcessGroup::from_state(state);
      }
      if (handle.is_inert()) continue;
      get_name_of_process_group(handle);
      if (dynamic_cast<torchbind::Holder<bindings::NcclGroup>*>(holder.get()) != nullptr)
        bindings::check_is_nccl(handle);
    }
  } catch (const Error& error) {
    throw_error(error.kind(), c10::str("loading ", std::quoted(source), ": ", error.detail()));
  }
}

torch::jit::Module load(const std::string& path, const LoadOptions& options) {
  torch::jit::Module module;
  embedding::load_checked(path, std::nullopt, options.groups,
                          [&] { module = torch::jit::load(path, options.device); });
  return module;
}

}  // namespace dist_c10d
