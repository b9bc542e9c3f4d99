#include "dist_c10d/data_parallel.h"

#include <gtest/gtest.h>

#include "dist_c10d/load.h"
#include "dist_c10d/run_local.h"

namespace dist_c10d {
namespace {

/// `used` is in every pass, `sometimes` only where the input is positive, and `never` in none.
torch::jit::Module make_model(double start) {
  torch::jit::Module model("Model");
  for (const char* name : {"used", "sometimes", "never"})
    model.register_parameter(name, at::full({2}, start).requires_grad_(), /*is_buffer=*/false);
  model.register_buffer("scale", at::full({1}, start));
  model.define(R"(
    def forward(self, x: float):
        y = self.used * x * self.scale
        if x > 0:
            y = y + self.sometimes * self.sometimes
        return y.sum()
  )");
  return model;
}

at::Tensor loss(torch::jit::Module& model, double x) { return model.forward({x}).toTensor(); }

/// NaN if there is none. It takes the gradient away.
double take_gradient(const torch::jit::Module& model, const char* name) {
  const at::Tensor gradient = std::exchange(model.attr(name).toTensor().mutable_grad(), {});
  return gradient.defined() ? gradient[1].item<double>() : NAN;
}

TEST(DataParallel, AveragesWhatAnyMemberUsedOrAccumulated) {
  run_local(
      [](int rank) {
        torch::jit::Module model = make_model(1.0 + rank);
        const DataParallel parallel(model, {.bucket_bytes = 8});
        // From the third run on, TorchScript has optimised the graph.
        for (int step = 0; step < 4; ++step) {
          parallel.backward(loss(model, rank == 0 ? 3 : -1));
          EXPECT_EQ(take_gradient(model, "used"), 1);
          EXPECT_EQ(take_gradient(model, "sometimes"), 1);

          loss(model, 2 + 2 * rank).backward();
          parallel.backward(loss(model, -1));
          EXPECT_EQ(take_gradient(model, "used"), 2);
          EXPECT_EQ(take_gradient(model, "sometimes"), 2);
          EXPECT_TRUE(std::isnan(take_gradient(model, "never")));
        }
      },
      2);
}

TEST(DataParallel, SaysWhenAParameterWasLeftOutUnlooked) {
  run_local(
      [](int /*rank*/) {
        torch::jit::Module model = make_model(1);
        const DataParallel parallel(model, {.find_unused_parameters = false});
        EXPECT_THROW(parallel.backward(loss(model, 1)), InvalidArgument);
      },
      2);
}

TEST(DataParallel, ModelsThatDifferAreAMismatch) {
  run_local(
      [](int rank) {
        const Tensors parameters = {at::ones({1 + rank}).requires_grad_()};
        EXPECT_THROW(DataParallel{parameters}, Mismatch);
      },
      2);
}

}  // namespace
}  // namespace dist_c10d
