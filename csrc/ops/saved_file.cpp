#include "dist_c10d/saved_file.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <caffe2/serialize/file_adapter.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "dist_c10d/setup.h"
#include "frontend/recorded_groups.h"
#include "ops/archive.h"

namespace dist_c10d {
namespace {

using Kind = SavedFile::Kind;

std::shared_ptr<caffe2::serialize::ReadAdapterInterface> open_file(
    const std::string& source, std::optional<std::string_view> contents) {
  using namespace caffe2::serialize;
  if (contents) return std::make_shared<MemoryReadAdapter>(contents->data(), contents->size());
  const std::string path = expand_home(source);
  // Asked before opening it, which for a FIFO waits for a writer.
  const auto status = std::filesystem::status(path);
  if (!exists(status)) throw InvalidArgument("there is no such file");
  if (!is_regular_file(status)) throw InvalidArgument("it is not a regular file");
  return std::make_shared<FileAdapter>(path);
}

constexpr std::string_view kCompiledModels = "data/aotinductor/";

/// The one that is wanted; else the only one, or that with torch's default name; else none.
std::string choose_model(const std::vector<std::string>& records, const std::string& wanted) {
  std::set<std::string> names;
  for (const std::string& record : records) {
    if (record.starts_with(kCompiledModels)) names.emplace(split(record, '/')[2]);
  }
  if (wanted.empty())
    return names.size() == 1 ? *names.begin() : names.contains("model") ? "model" : "";
  if (names.contains(wanted)) return wanted;
  throw InvalidArgument("it has no model ", quote(wanted), ", only ", printable(join(names)));
}

constexpr std::string_view kOurOps = "dist_c10d_graph";

/// Finds the handle of each of our ops in a graph. A node is
/// {"target": op, "inputs": [{"arg": {"as_int": 2}}, ...]}, and may hold other graphs.
void collect_handles(const nlohmann::json& value, std::vector<ProcessGroup>& handles) {
  if (!value.is_structured()) return;
  for (const nlohmann::json& item : value) collect_handles(item, handles);
  if (!value.contains("target") || !value.contains("inputs")) return;

  const nlohmann::json& inputs = value["inputs"];
  const auto input = [&](size_t position) { return inputs.at(position).at("arg").front(); };
  // In a decomposed program, an op that is kept in order is an argument of this one.
  const bool is_wrapped = value["target"] == "torch.ops.higher_order.with_effects";
  const std::string op = is_wrapped ? input(1) : value["target"];
  if (op.find(kOurOps) == op.npos) return;
  // Such as "dist_c10d_graph::expect", or "torch.ops.dist_c10d_graph.expect.default".
  const size_t begin = op.find_first_not_of(".:", op.find(kOurOps) + kOurOps.size());
  const std::string name = concat(kOurOps, "::", op.substr(begin, op.find('.', begin) - begin));
  const auto& schema = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").schema();
  const auto argument = [&](const char* parameter, const nlohmann::json& otherwise = {}) {
    const auto index = schema.argumentIndexWithName(parameter);
    const size_t position = index ? *index + (is_wrapped ? 2 : 0) : inputs.size();
    return position < inputs.size() ? input(position) : otherwise;
  };
  if (argument("group").is_null()) return;
  handles.emplace_back(argument("group"), argument("rank"), argument("size"),
                       argument("shard_set", 0));
  if (const nlohmann::json members = argument("members"); members.is_array())
    handles.back() = handles.back().with_members(members);
}

}  // namespace

std::string_view to_string(SavedFile::Kind kind) {
  switch (kind) {
    case Kind::TorchScript: return "a TorchScript model";
    case Kind::ExportedProgram: return "an exported program";
    case Kind::Package: return "an AOTInductor package";
    default: return "no saved model";
  }
}

SavedFile examine(const std::string& source, std::optional<std::string_view> contents,
                  const std::string& model_name) {
  const auto file = open_file(source, contents);
  const std::vector<std::string> records = verified_records(file);
  const auto has = [&](std::string_view prefix) {
    return std::ranges::any_of(records, [&](const auto& name) { return name.starts_with(prefix); });
  };
  if (has("constants.pkl")) return {Kind::TorchScript};
  const bool is_package = has(kCompiledModels);
  if (!is_package && !has("models/")) return {Kind::Other};

  SavedFile saved{is_package ? Kind::Package : Kind::ExportedProgram};
  std::string prefix = "models/model.";
  if (is_package) {
    const std::string& chosen = saved.compiled.model_name = choose_model(records, model_name);
    prefix = concat(kCompiledModels, chosen, chosen.empty() ? "" : "/");
  }
  caffe2::serialize::PyTorchStreamReader archive(file);
  const auto text_of = [&](const std::string& name) {
    const auto [data, size] = archive.getRecord(name);
    return std::string(static_cast<const char*>(data.get()), size);
  };
  for (const std::string& name : records) {
    if (!name.starts_with(prefix)) continue;
    if (name.ends_with(".wrapper.cpp")) saved.compiled.source = text_of(name);
    saved.compiled.has_ptx |= name.ends_with(".fatbin") || name.ends_with(".ptx");
    if (!name.ends_with(".json") || name.ends_with("_metadata.json")) continue;
    if (const std::string text = text_of(name); text.find(kOurOps) != text.npos)
      collect_handles(nlohmann::json::parse(text), saved.groups);
  }
  return saved;
}

std::vector<ProcessGroup> bind_to_live_groups(std::vector<ProcessGroup> handles,
                                              const std::map<std::string, std::string>& renames,
                                              bool creates) {
  std::vector<ProcessGroup> recorded;
  for (ProcessGroup& handle : handles) {
    const auto renamed = renames.find(handle.name());
    std::vector<std::string> state = handle.state();
    if (renamed != renames.end()) state[0] = renamed->second;
    recorded.push_back(handle = ProcessGroup::from_state(state));
    // The new name may be that of a replica, on other ranks.
    if (renamed != renames.end() && handle.members())
      handle = {handle.name(), handle.expected_rank(), handle.expected_size(), handle.shard_set()};
  }
  if (creates || (!handles.empty() && wants_auto_init())) create_groups(std::move(recorded));
  for (const ProcessGroup& handle : handles) {
    if (!handle.is_inert()) get_name_of_process_group(handle);
  }
  return handles;
}

void while_loading(const std::string& source, const std::function<void()>& load) {
  const std::string prefix = concat("loading ", quote(source), ": ");
  try {
    load();
  } catch (const Error& error) {
    throw_error(error.kind(), prefix + error.detail());
  } catch (const std::exception& error) {
    const std::string reason = message_of(error);
    throw InvalidArgument(prefix, "it cannot be read as a TorchScript or .pt2 model: ",
                          reason.substr(0, reason.find("\nAt:")));
  }
}

}  // namespace dist_c10d
