// One rank of `trainer_bench`: the step that python_rank.py times under DDP, with `DataParallel`.
#include <ATen/ATen.h>
#include <dist_c10d/data_parallel.h>

#include "in_turns.h"

int main() {
  dist_c10d::init_process_group();
  dist_c10d::Tensors parameters;
  for (int layer = 0; layer < 4; ++layer) {
    parameters.push_back(at::empty({1024, 1024}).uniform_(-1.0 / 32, 1.0 / 32).requires_grad_());
    parameters.push_back(at::zeros({1024}).requires_grad_());
  }
  const dist_c10d::DataParallel parallel(parameters, {.find_unused_parameters = false});
  const at::Tensor batch = at::randn({32, 1024});

  const auto step = [&] {
    at::Tensor x = batch;
    for (size_t i = 0; i < parameters.size(); i += 2)
      x = at::linear(x, parameters[i], parameters[i + 1]).relu();
    parallel.backward(x.square().mean());
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters)
      parameter.sub_(std::exchange(parameter.mutable_grad(), {}), 1e-3);
  };
  dist_c10d::bench::time_in_turns({{"step", step}}, 31, /*calls_per_batch=*/1);
  dist_c10d::destroy_process_group();
}
