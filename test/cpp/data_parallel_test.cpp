#include "dist_c10d/data_parallel.h"

#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

#include "dist_c10d/load.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/training.h"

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

TEST(DataParallel, AveragesWithoutLookingForUnusedParameters) {
  run_local(
      [](int rank) {
        torch::jit::Module model = make_model(1);
        const DataParallel parallel(model, {.bucket_bytes = 8, .find_unused_parameters = false});
        parallel.backward(loss(model, rank == 0 ? 3 : -1));
        EXPECT_EQ(take_gradient(model, "used"), 1);
        EXPECT_EQ(take_gradient(model, "sometimes"), 1);
      },
      2);
}

/// Makes a pass in which the gradients are 1 and 2, and expects 1.5 of those that require one.
void expect_mean(const DataParallel& parallel, torch::nn::Linear& model, int rank) {
  model->zero_grad();
  parallel.backward(model(at::ones({2}, model->weight.options())).sum() * (rank + 1));
  for (const at::Tensor& parameter : model->parameters()) {
    EXPECT_EQ(parameter.grad().defined(), parameter.requires_grad());
    EXPECT_TRUE(!parameter.requires_grad() || parameter.grad().eq(1.5).all().item<bool>());
  }
}

void load_a_checkpoint(torch::nn::Linear& model) {
  torch::nn::Linear saved(2, 3);
  for (const at::Tensor& parameter : saved->parameters()) parameter.detach().fill_(4);
  std::stringstream file;
  torch::save(saved, file);
  torch::load(model, file);
}

TEST(DataParallel, FollowsItsModel) {
  run_local(
      [](int rank) {
        torch::nn::Linear model(2, 3);
        model->bias.requires_grad_(false);
        const DataParallel parallel(*model);
        expect_mean(parallel, model, rank);
        model->bias.requires_grad_(true);
        expect_mean(parallel, model, rank);
        load_a_checkpoint(model);
        expect_mean(parallel, model, rank);
        model->to(at::kDouble);
        expect_mean(parallel, model, rank);
        if (rank == 1) model->weight.set_data(model->weight.detach().t().contiguous().t());
        expect_mean(parallel, model, rank);
        model->weight.requires_grad_(false);
        expect_mean(parallel, model, rank);
      },
      2);
}

TEST(DataParallel, RefusesModelsThatHaveComeToDiffer) {
  run_local(
      [](int rank) {
        torch::nn::Linear model(2, 3);
        const DataParallel parallel(*model);
        if (rank == 1) load_a_checkpoint(model);
        EXPECT_THROW(expect_mean(parallel, model, rank), Mismatch);
        broadcast_parameters(model->parameters());
        model->bias.requires_grad_(rank == 0);
        EXPECT_THROW(expect_mean(parallel, model, rank), Mismatch);
        model->bias.requires_grad_(true);
        expect_mean(parallel, model, rank);
        model = torch::nn::Linear(2, 3);
        EXPECT_THROW(expect_mean(parallel, model, rank), InvalidArgument);
      },
      2);
}

TEST(DataParallel, LaysOutGradientsAlikeWhateverTheirStrides) {
  run_local(
      [](int rank) {
        const at::Tensor weight =
            (rank == 0 ? at::ones({2, 3}) : at::ones({3, 2}).t()).requires_grad_();
        const at::Tensor x = at::arange(6, at::kFloat).view({2, 3});
        DataParallel(Tensors{weight}).backward((weight * x).sum());
        EXPECT_TRUE(weight.grad().equal(x));
      },
      2);
}

TEST(DataParallel, AMemberWithAnEmptyBatchTakesPart) {
  run_local(
      [](int rank) {
        torch::jit::Module model = make_model(1);
        const DataParallel parallel(model, {.bucket_bytes = 8});
        for (const bool requires_grad : {false, true, false}) {
          parallel.backward(rank == 0 ? loss(model, -4)
                                      : at::zeros({}).requires_grad_(requires_grad));
          EXPECT_EQ(take_gradient(model, "used"), -2);
        }
      },
      2);
}

TEST(DataParallel, SendsAgainWhatAnInnerPassAddsTo) {
  run_local(
      [](int rank) {
        const at::Tensor inner = at::ones({1}).requires_grad_();
        const at::Tensor outer = at::ones({1}).requires_grad_();
        const DataParallel parallel(Tensors{outer, inner}, {.bucket_bytes = 1});
        const at::Tensor y = outer * 2;
        y.register_hook([&](const at::Tensor&) {
          const c10::AutoGradMode grad_mode(true);
          if (rank == 1) (inner * 6).backward();
        });
        parallel.backward(y);
        EXPECT_EQ(inner.grad().item<float>(), 3);
        EXPECT_EQ(outer.grad().item<float>(), 2);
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
