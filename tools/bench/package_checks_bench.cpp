// `package_checks_bench CHECKED UNCHECKED`, as a job of one rank, with the files of
// package_checks.py. Times a run of each.
#include <ATen/ops/ones.h>
#include <dist_c10d/package.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "in_turns.h"

int main(int argc, char** argv) {
  namespace dist = dist_c10d;
  constexpr int kRuns = 200;
  TORCH_CHECK(argc == 3, "usage: package_checks_bench CHECKED UNCHECKED");
  dist::init_process_group();
  const dist::Package checked = dist::load_package(argv[1]);
  const dist::Package unchecked = dist::load_package(argv[2]);
  const dist::Tensors inputs = {at::ones({1, 7}, at::kLong), at::ones({1, 7}), at::ones({2, 3, 4})};

  const auto batch_of = [&](auto& model) {
    return [&] {
      at::Tensor result;
      for (int i = 0; i < kRuns; ++i) result = model.run(inputs)[0];
      TORCH_CHECK(*result.const_data_ptr<float>() == 8, "a result was wrong");
    };
  };
  dist::bench::time_in_turns({{"our loader", batch_of(checked)},
                              {"torch's loader", batch_of(checked.loader())},
                              {"unchecked", batch_of(unchecked.loader())}},
                             201, kRuns);
  dist::destroy_process_group();
}
