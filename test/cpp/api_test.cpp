// The C++ API, as a program with no Python uses it.
#include <ATen/ATen.h>

#include <filesystem>

#include "dist_c10d/dist_c10d.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

using Api = OnCpuBackends;
RUN_ON_CPU_BACKENDS(Api);

std::vector<double> values(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to(at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

using Values = std::vector<double>;

TEST_P(Api, ReducesAColumnAndNothingElse) {
  const auto results = run_local(
      [](int rank) {
        const at::Tensor matrix = at::arange(6).view({3, 2}) + 10 * rank;
        all_reduce(matrix.select(1, 0));
        return values(matrix);
      },
      2, GetParam());
  EXPECT_EQ(results[0], Values({10, 1, 14, 3, 18, 5}));
  EXPECT_EQ(results[1], Values({10, 11, 14, 13, 18, 15}));
}

TEST_P(Api, GathersComplexNumbers) {
  run_local(
      [](int rank) {
        const at::Tensor all = at::empty({3}, at::kComplexFloat);
        all_gather_into_tensor(
            all, at::full({1}, c10::complex<float>(rank, 1), at::kComplexFloat).conj());
        EXPECT_EQ(values(at::view_as_real(all)), Values({0, -1, 1, -1, 2, -1}));
      },
      3, GetParam());
}

TEST_P(Api, TranslatesRanksInASubgroup) {
  run_local(
      [](int rank) {
        const ProcessGroup pair = new_group({2, 1}, {.name = "pair"});
        const at::Tensor by_global = at::full({1}, rank);
        const at::Tensor by_group = at::full({1}, rank);
        broadcast(by_global, 1, {.group = pair});
        broadcast(by_group, group_rank(1), {.group = pair});
        EXPECT_EQ(pair.rank(), rank - 1);
        EXPECT_EQ(by_global.item<int>(), rank == 0 ? 0 : 1);
        EXPECT_EQ(by_group.item<int>(), rank == 0 ? 0 : 2);
      },
      3, GetParam());
}

TEST_P(Api, AsynchronousCallsKeepTheirOrder) {
  run_local(
      [](int) {
        const at::Tensor x = at::ones({100'000});
        const Work first = all_reduce(x, ReduceOp::Sum, {.async_op = true});
        const auto future = all_reduce(x, ReduceOp::Sum, {.async_op = true}).get_future();
        future->waitAndThrow();
        EXPECT_TRUE(first.is_completed());
        EXPECT_TRUE(future->value().toTensorVector()[0].eq(4).all().item<bool>());
      },
      2, GetParam());
}

TEST_P(Api, MatchesMessagesByTag) {
  run_local(
      [](int rank) {
        if (rank == 1) {
          isend(at::full({200'000}, 1), 0, {.tag = 1});
          isend(at::full({3}, 2), 0, {.tag = 2});
          return;
        }
        const at::Tensor small = at::empty({3}, at::kLong);
        const at::Tensor large = at::empty({200'000}, at::kLong);
        EXPECT_EQ(recv(small, std::nullopt, {.tag = 2}), 1);
        EXPECT_EQ(recv(large, 1, {.tag = 1}), 1);
        EXPECT_EQ(values(small), Values(3, 2));
        EXPECT_EQ(values(large), Values(200'000, 1));
      },
      2, GetParam());
}

TEST_P(Api, SharesCoalescesAndSumsSparseTensors) {
  run_local(
      [](int rank) {
        EXPECT_EQ(values(share(rank == 1 ? std::optional(at::eye(2)) : std::nullopt, 1)),
                  Values({1, 0, 0, 1}));
        const Tensors mixed = {at::full({2}, rank), at::full({1}, 0.5)};
        all_reduce_coalesced(mixed);
        EXPECT_EQ(values(at::cat(mixed)), Values({1, 1, 1}));
        const at::Tensor sparse = (at::eye(3)[rank] + at::eye(3)[1]).to_sparse();
        all_reduce(sparse);
        EXPECT_EQ(values(sparse.to_dense()), Values({1, 3, 0}));
      },
      2, GetParam());
}

TEST_P(Api, GradientsCrossRanks) {
  run_local(
      [](int rank) {
        // The ranks' losses add up to 3 * (x0 + 2 * x1 + 3 * x2), where rank 1 holds x1 and x2.
        const at::Tensor x = at::ones({rank + 1}, at::kDouble).requires_grad_();
        const at::Tensor all = functional::all_gather(x, 0, {}, {1, 2});
        ((all * at::arange(1, 4)).sum() * (rank + 1)).backward();
        EXPECT_EQ(values(x.grad()), rank == 0 ? Values({3}) : Values({6, 9}));
      },
      2, GetParam());
}

TEST_P(Api, AveragesGradientsThatOnlySomeRanksHave) {
  run_local(
      [](int rank) {
        Tensors parameters(3);
        for (at::Tensor& parameter : parameters)
          parameter = at::full({2}, 1.0 + rank).requires_grad_();
        broadcast_parameters(parameters, 1, {.bucket_bytes = 16});
        (parameters[0].square().sum() + (rank == 0 ? parameters[1].sum() : at::zeros({})))
            .backward();
        average_gradients(parameters, {.bucket_bytes = 16});
        EXPECT_EQ(values(parameters[0].grad()), Values({4, 4}));
        EXPECT_EQ(values(parameters[1].grad()), Values({0.5, 0.5}));
        EXPECT_FALSE(parameters[2].grad().defined());
      },
      2, GetParam());
}

TEST_P(Api, HooksSeeEachCallUntilRemoved) {
  run_local(
      [](int) {
        std::vector<std::string> seen;
        const auto remove = on_completion({}, [&](const CompletedCall& call) {
          seen.push_back(c10::str(call.name, call.number, ":", call.bytes));
        });
        all_reduce(at::ones({4}));
        barrier({.async_op = true}).wait();
        remove();
        barrier();
        EXPECT_EQ(seen, std::vector<std::string>({"all_reduce1:16", "barrier2:0"}));
        EXPECT_EQ(ProcessGroup().stats().calls, 3);
      },
      2, GetParam());
}

TEST(Api64, SixtyFourRanksRunInOneProcess) {
  const auto sums = run_local(
      [](int rank) { return functional::all_reduce(at::full({}, rank)).item<int>(); }, 64);
  EXPECT_EQ(sums, std::vector<int>(64, 63 * 64 / 2));
}

TEST(Errors, HaveTheirOwnTypes) {
  EXPECT_TRUE(throws<GroupNotFound>([] { barrier({.group = "tp"}); }, "\"tp\""));
  EXPECT_TRUE(throws<InvalidArgument>([] { init_process_group({.backend = "glue"}); }, "gloo"));
  EXPECT_TRUE(throws<InvalidArgument>([] { load("/proc/self/status"); }, "TorchScript"));
  EXPECT_TRUE(throws<InvalidArgument>([] { load("/dev/zero"); }, "not a regular file"));
  const std::string missing = std::filesystem::temp_directory_path() / "no such folder" / "store";
  EXPECT_TRUE(throws<StoreError>([&] { FileStore{missing}; }, missing));
  run_local(
      [](int) {
        EXPECT_TRUE(throws<WrongShard>([] { barrier({.group = {"world", 1, 2}}); }, "rank 1 of 2"));
        EXPECT_TRUE(throws<InvalidArgument>([] { all_reduce(at::Tensor()); }, "undefined"));
        EXPECT_TRUE(
            throws<Unavailable>([] { barrier({.group = new_group({0}, {.backend = "null"})}); }));
      },
      1);
}

}  // namespace
}  // namespace dist_c10d::testing
