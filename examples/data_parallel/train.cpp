// Data-parallel training: every rank holds the whole model, and takes a part of each batch.
//
//   dist-c10d launch -n 2 -- data_parallel_train [WEIGHTS_FILE]
//
// Any number of ranks that divides the batch reaches the same weights, up to rounding.
#include <dist_c10d/data_parallel.h>
#include <dist_c10d/functional.h>
#include <dist_c10d/setup.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <iostream>

namespace {

namespace dist = dist_c10d;

constexpr int kSteps = 200;
constexpr int kBatchSize = 120;

torch::nn::Sequential train(const dist::ProcessGroup& world) {
  TORCH_CHECK(kBatchSize % world.size() == 0, "the ranks must divide a batch of ", kBatchSize);

  // Each rank draws weights of its own, and then all take rank 0's.
  torch::manual_seed(world.rank());
  torch::nn::Sequential model(torch::nn::Linear(2, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  const dist::DataParallel parallel(*model);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));

  torch::manual_seed(1234);  // From here on, all ranks draw the same batches.
  for (int step = 0; step <= kSteps; ++step) {
    const auto points = torch::randn({kBatchSize, 2}).chunk(world.size())[world.rank()];
    const auto targets = points.sum(1, /*keepdim=*/true).sin();
    const auto loss = torch::mse_loss(model->forward(points), targets);

    optimizer.zero_grad();
    parallel.backward(loss);
    optimizer.step();

    if (step % 50 == 0) {
      const auto mean = dist::functional::all_reduce(loss.detach(), dist::ReduceOp::Avg);
      if (world.rank() == 0) std::cout << "step " << step << ", loss " << mean.item() << '\n';
    }
  }
  return model;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto world = dist::init_process_group();
  const auto model = train(world);
  if (argc > 1 && world.rank() == 0) torch::save(model, argv[1]);
  dist::destroy_process_group();
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
}
