#include "ops/graph_handles.h"

#include <nlohmann/json.hpp>

namespace dist_c10d {
namespace {

using nlohmann::json;

/// A node is {"target": op, "inputs": [{"arg": {"as_int": 2}}, ...]}, and may hold other graphs.
void collect(const json& value, std::vector<ProcessGroup>& handles) {
  if (!value.is_structured()) return;
  for (const json& item : value) collect(item, handles);
  if (!value.contains("target") || !value.contains("inputs")) return;

  const json& inputs = value["inputs"];
  const auto argument = [&](size_t position) { return inputs.at(position).at("arg").front(); };
  // In a decomposed program, an op that is kept in order is an argument of this one.
  const bool is_wrapped = value["target"] == "torch.ops.higher_order.with_effects";
  const std::string op = is_wrapped ? argument(1) : value["target"];
  const size_t first = is_wrapped ? 2 : 0;
  if (op.find("dist_c10d_graph") == op.npos || op.find("check_inputs") != op.npos) return;
  const size_t with_shard_set = first + (op.find("functional") != op.npos ? 17 : 16);
  handles.emplace_back(argument(first), argument(first + 1), argument(first + 2),
                       inputs.size() == with_shard_set ? argument(with_shard_set - 1) : json(0));
}

}  // namespace

std::vector<ProcessGroup> handles_in_graph(std::string_view text) {
  std::vector<ProcessGroup> handles;
  if (text.find("dist_c10d_graph") != std::string_view::npos) collect(json::parse(text), handles);
  return handles;
}

}  // namespace dist_c10d
