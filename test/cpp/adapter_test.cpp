// The adapter over c10d's backends, with stock Gloo behind it. test/gpu has NCCL.
#include "backend/c10d/adapter.h"

#include "dist_c10d/collectives.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "support.h"
#include "transport/network/gloo/stock_gloo.h"

namespace dist_c10d::testing {
namespace {

void register_stock_gloo() {
  register_backend("Stock", [](const auto& store, int rank, int size, Duration timeout) {
    return make_stock_gloo(store, rank, size, "127.0.0.1", timeout);
  });
}

TEST(RegisteredBackend, GetsOurLayoutsAndDtypes) {
  register_stock_gloo();
  run_local(
      [](int rank) {
        EXPECT_EQ(get_backend(), "gloo") << "the name is the backend's own";
        const at::Tensor matrix = at::full({3, 2}, 20'000 + rank, at::kShort);
        all_reduce(matrix.select(1, 0), ReduceOp::Max);
        EXPECT_TRUE(matrix.select(1, 0).eq(20'001).all().item<bool>());
        EXPECT_TRUE(matrix.select(1, 1).eq(20'000 + rank).all().item<bool>());

        const Tensors uneven = {at::zeros({1}, at::kBool), at::zeros({3}, at::kBool)};
        all_gather(uneven, at::ones_like(uneven[rank]));
        EXPECT_TRUE(at::cat(uneven).all().item<bool>());
      },
      2, "STOCK");
}

TEST(RegisteredBackend, ComparesCallsWhenAskedTo) {
  register_stock_gloo();
  run_local(
      [](int rank) {
        const CallOptions checked{.group =
                                      new_group({0, 1}, {.backend = "stock", .check_calls = true})};
        const at::Tensor x = at::ones({4});
        all_reduce(x, ReduceOp::Sum, checked);
        EXPECT_EQ(x.sum().item<float>(), 8);
        // Unchecked, stock Gloo would end the process here.
        EXPECT_TRUE(throws<Mismatch>(
            [&] { all_reduce(at::ones({4 + 4 * rank}), ReduceOp::Sum, checked); }, "of 8 Float"));
      },
      2);
}

TEST(Adapter, LeavesABackendBoundToItsDevice) {
  struct Idle : c10d::Backend {
    Idle() : Backend(0, 2) {}
  };
  const auto backend = c10::make_intrusive<Idle>();
  backend->setBoundDeviceId(at::Device(at::kCUDA, 3));
  const Adapter adapter(backend, {.members = {{0}, {1}}});
  EXPECT_EQ(backend->getBoundDeviceId(), at::Device(at::kCUDA, 3));
}

}  // namespace
}  // namespace dist_c10d::testing
