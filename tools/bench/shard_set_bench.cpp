// `shard_set_bench FOLDER`, with a set of small_set.py's. As a job of one rank it calls the set
// through load_sharded. As a job of two, each rank calls its own shard, and has the input already.
#include <ATen/ops/ones.h>
#include <dist_c10d/load.h>
#include <dist_c10d/package.h>
#include <dist_c10d/sharded.h>

#include <filesystem>

#include "in_turns.h"

namespace {

namespace dist = dist_c10d;
using Model = std::function<at::Tensor(const at::Tensor&)>;

Model load_model(const std::string& folder) {
  if (dist::get_world_size() == 1) {
    return
        [set = dist::load_sharded(folder)](const auto& x) { return set.forward({x}).toTensor(); };
  }
  const std::string file = c10::str(folder, "/shard", dist::get_rank(), ".pt");
  if (std::filesystem::exists(file)) {
    return [script = dist::load(file, {.create_groups = true})](const auto& x) mutable {
      return script.forward({x}).toTensor();
    };
  }
  return [package = dist::load_package(file + "2", {.create_groups = true})](const auto& x) {
    return package.run({x})[0];
  };
}

}  // namespace

int main(int argc, char** argv) {
  constexpr int kCalls = 200;
  constexpr int kWidth = 64;
  TORCH_CHECK(argc == 2, "usage: shard_set_bench FOLDER");
  const c10::NoGradGuard no_gradients;
  dist::init_process_group();
  const Model model = load_model(argv[1]);
  const at::Tensor x = at::ones({1, kWidth});
  const auto batch = [&] {
    at::Tensor result;
    for (int i = 0; i < kCalls; ++i) result = model(x);
    TORCH_CHECK(*result.const_data_ptr<float>() == 2 * kWidth * kWidth, "a result was wrong");
  };
  dist::bench::time_in_turns({{"call", batch}}, 201, kCalls);
  dist::destroy_process_group();
}
