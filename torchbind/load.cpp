#include "dist_c10d/load.h"

#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/operator.h>
#include <torch/csrc/jit/serialization/import.h>

#include <set>

#include "dist_c10d/bindings.h"

namespace dist_c10d {
namespace {

namespace jit = torch::jit;

/// The position of the node's `group`, if it is one of our ops or a method of the frontend.
std::optional<int> group_position(const jit::Node& node) {
  if (node.kind() != jit::prim::CallMethod) {
    const std::string_view op = node.kind().toQualString();
    const bool is_ours = op.starts_with("dist_c10d::") || op.starts_with("dist_c10d_graph::");
    return is_ours ? node.schema().argumentIndexWithName("group") : std::nullopt;
  }
  const auto type = node.input(0)->type()->cast<c10::ClassType>();
  if (type != bindings::classes().at("frontend")) return std::nullopt;
  return type->getMethod(node.s(jit::attr::name)).getSchema().argumentIndexWithName("group");
}

/// Renames the groups that a model names by a string, or by leaving the name out.
struct Renamer {
  std::optional<std::string> new_name(const c10::IValue& group) const {
    if (!group.isNone() && !group.isString()) return std::nullopt;
    const auto found = renames.find(group.isNone() ? "world" : group.toStringRef());
    return found == renames.end() ? std::nullopt : std::optional(found->second);
  }

  void visit(jit::Block& block) {
    for (jit::Node* node : block.nodes()) {
      for (jit::Block* inner : node->blocks()) visit(*inner);
      const auto position = group_position(*node);
      if (!position) continue;
      const jit::Value* group = node->input(*position);
      const bool is_none = group->type()->kind() == c10::NoneType::Kind;
      if (const auto constant = is_none ? std::optional(c10::IValue()) : jit::toIValue(group)) {
        const jit::WithInsertPoint before(node);
        if (const auto name = new_name(*constant))
          node->replaceInput(*position, block.owningGraph()->insertConstant(*name));
      } else if (const jit::Node* source = group->node(); source->kind() == jit::prim::GetAttr) {
        attributes.emplace(source->input()->type().get(), source->s(jit::attr::name));
      }
    }
  }

  const std::map<std::string, std::string>& renames;
  /// Those that hold a call's group, with their modules' types.
  std::set<std::pair<const c10::Type*, std::string>> attributes;
};

bool is_pt2(SavedFile::Kind kind) {
  return kind == SavedFile::Kind::Package || kind == SavedFile::Kind::ExportedProgram;
}

/// For Python, whose extension does not link this library.
[[maybe_unused]] const bool kHasRenamingOp = [] {
  const auto rename = [](jit::Stack& stack) {
    std::map<std::string, std::string> renames;
    for (const auto& entry : jit::pop(stack).toGenericDict())
      renames[entry.key().toStringRef()] = entry.value().toStringRef();
    rename_bare_groups(jit::pop(stack).toModule(), renames);
  };
  jit::registerOperator(
      jit::Operator("_dist_c10d::rename_bare_groups(Any model, Dict(str, str) renames) -> ()",
                    rename, c10::AliasAnalysisKind::CONSERVATIVE));
  return true;
}();

}  // namespace

void rename_bare_groups(const jit::Module& model,
                        const std::map<std::string, std::string>& renames) {
  if (renames.empty()) return;
  std::set<std::shared_ptr<jit::Graph>> graphs;
  for (const jit::Module& module : model.modules()) {
    for (const jit::Method& method : module.get_methods()) graphs.insert(method.graph());
  }
  // All first, so that no graph takes in another that has been renamed already.
  for (const auto& graph : graphs) jit::Inline(*graph);
  Renamer renamer{renames};
  for (const auto& graph : graphs) renamer.visit(*graph->block());

  std::set<const c10::ivalue::Object*> seen;
  for (jit::Module module : model.modules()) {
    if (!seen.insert(module._ivalue().get()).second) continue;
    for (const auto& [type, attribute] : renamer.attributes) {
      if (type != module.type().get()) continue;
      if (const auto name = renamer.new_name(module.attr(attribute)))
        module.setattr(attribute, *name);
    }
  }
}

jit::Module load(const std::string& path, const LoadOptions& options) {
  jit::Module module;
  while_loading(path, [&] {
    if (const SavedFile::Kind kind = examine(path).kind; is_pt2(kind)) {
      throw InvalidArgument("it is ", to_string(kind),
                            ", not a TorchScript model; load_package opens a compiled one");
    }
    bindings::load_with_live_groups(options.groups, options.create_groups,
                                    [&] { module = jit::load(expand_home(path), options.device); });
  });
  rename_bare_groups(module, options.groups);
  return module;
}

SavedFile inspect(const std::string& path) {
  SavedFile saved;
  while_loading(path, [&] {
    saved = examine(path);
    if (!is_pt2(saved.kind))
      saved.groups = bindings::handles_loaded_by([&] { jit::load(expand_home(path), c10::kCPU); });
  });
  return saved;
}

}  // namespace dist_c10d
