// TorchScript shards in a set, and a whole set inside one TorchScript model.
#include <torch/custom_class.h>

#include <mutex>

#include "dist_c10d/load.h"
#include "dist_c10d/sharded.h"

namespace dist_c10d::torchbind {
namespace {

embedding::Shard load_shard(const std::string& path, std::optional<c10::Device> device) {
  const torch::jit::Module module = load(path, {.device = device});
  ModelInterface interface;
  for (const torch::jit::Method& method : module.get_methods()) {
    const c10::FunctionSchema& schema = method.function().getSchema();
    const auto& arguments = schema.arguments();
    interface.methods.emplace(method.name(),
                              schema.cloneWithArguments({arguments.begin() + 1, arguments.end()}));
  }
  return {std::move(interface),
          [module](const std::string& name, std::vector<c10::IValue> arguments) {
            return module.get_method(name)(std::move(arguments));
          }};
}

/// The attribute of a set's model.pt. Loading starts nothing: the first call does.
class ShardSet final : public torch::CustomClassHolder {
 public:
  using State = std::tuple<int64_t, std::string>;

  ShardSet(int64_t id, std::string folder) : id_(id), folder_(std::move(folder)) {}

  c10::IValue run(const std::string& method, const c10::IValue& arguments) {
    return model().run_method(method, arguments.toTupleRef().elements().vec());
  }
  void reset() { model().reset(); }
  State state() const { return {id_, folder_}; }

 private:
  const ShardedModel& model() {
    std::call_once(has_started_,
                   [&] { model_ = load_sharded(embedding::find_shard_set(id_, folder_)); });
    return model_;
  }

  const int64_t id_;
  const std::string folder_;
  std::once_flag has_started_;
  ShardedModel model_;
};

[[maybe_unused]] const bool kHasShardSets = [] {
  using Self = c10::intrusive_ptr<ShardSet>;
  embedding::set_script_loader(load_shard);
  torch::class_<ShardSet>("dist_c10d", "ShardSet")
      .def(torch::init<int64_t, std::string>())
      .def("run", &ShardSet::run)
      .def("reset", &ShardSet::reset)
      .def_pickle([](const Self& self) { return self->state(); },
                  [](ShardSet::State state) {
                    return std::apply(Self::make<int64_t&, std::string&>, state);
                  });
  return true;
}();

}  // namespace
}  // namespace dist_c10d::torchbind
