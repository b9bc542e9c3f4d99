// The adapter over c10d's backends, with stock Gloo behind it, and with a fake in NCCL's place.
#include "dist_c10d/backend/adapter/adapter.h"

#include <latch>

#include "dist_c10d/backend/gloo/stock_gloo.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/frontend/frontend.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

using namespace std::chrono_literals;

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

/// Fails as NCCL does: by an exception, by a fault that its watchdog notes, or by blocking.
struct FakeNccl : c10d::Backend {
  FakeNccl() : Backend(0, 2) {}

  c10::intrusive_ptr<c10d::Work> allreduce(Tensors& /*tensors*/,
                                           const c10d::AllreduceOptions& /*opts*/) override {
    ++calls;
    behaviour();
    return {};
  }
  c10d::ErrorType getError() override { return fault; }
  void abort() override { aborted.count_down(); }

  std::function<void()> behaviour = [] {};
  c10d::ErrorType fault = c10d::ErrorType::SUCCESS;
  int calls = 0;
  std::latch aborted{1};
};

TEST(Adapter, LeavesABackendBoundToItsDevice) {
  const auto fake = c10::make_intrusive<FakeNccl>();
  fake->setBoundDeviceId(at::Device(at::kCUDA, 3));
  const Adapter adapter(fake, {.members = {{0}, {1}}, .is_nccl = true});
  EXPECT_EQ(fake->getBoundDeviceId(), at::Device(at::kCUDA, 3));
}

class OverNccl : public ::testing::Test {
 protected:
  void SetUp() override {
    const Members members = {{0}, {1}};
    const auto adapter =
        std::make_shared<Adapter>(fake, Adapter::Options{members, 0, /*is_nccl=*/true});
    Frontend::current().create({.name = kWorld, .timeout = 60s}, [&](GroupSpec&, const Patience&) {
      return Connection{{"nccl", adapter}, 1, 0, members};
    });
  }
  void TearDown() override { destroy_process_group(); }

  c10::intrusive_ptr<FakeNccl> fake = c10::make_intrusive<FakeNccl>();
  at::Tensor x = at::ones({2}, at::kInt);
};

TEST_F(OverNccl, WhatItLacksIsUnavailableAndHarmless) {
  EXPECT_TRUE(throws<Unavailable>([&] { all_reduce(x, ReduceOp::BitXor); }, "bxor"));
  EXPECT_TRUE(throws<Unavailable>([&] { send(x, 1, {.tag = 7}); }, "tags"));
  EXPECT_TRUE(throws<Unavailable>([&] { irecv(x); }, "any source"));
  all_reduce(x);
  EXPECT_EQ(fake->calls, 1);
}

TEST_F(OverNccl, AnErrorGetsOneOfOurKindsAndAbortsTheCommunicator) {
  fake->behaviour = [] {
    C10_THROW_ERROR(DistBackendError,
                    "NCCL error: remote process exited or there was a network error");
  };
  EXPECT_TRUE(throws<PeerLost>([&] { all_reduce(x); }, "all_reduce #1"));
  fake->aborted.wait();
  EXPECT_TRUE(throws<PeerLost>([&] { all_reduce(x); }, "remote process exited"));
  EXPECT_EQ(fake->calls, 1);
}

TEST_F(OverNccl, AFaultThatTheWatchdogNotedSurfacesOnTheNextCall) {
  all_reduce(x);
  fake->fault = c10d::ErrorType::TIMEOUT;
  EXPECT_TRUE(throws<Timeout>([&] { all_reduce(x); }, "earlier"));
  EXPECT_EQ(ProcessGroup().error(), ErrorKind::Timeout);
}

TEST_F(OverNccl, ACallThatBlocksIsAbortedAtItsTimeout) {
  fake->behaviour = [&] {
    fake->aborted.wait();
    throw std::runtime_error("NCCL communicator was aborted");
  };
  EXPECT_TRUE(throws<Timeout>([&] { all_reduce(x, ReduceOp::Sum, {.timeout = 50ms}); }, "50 ms"));
}

}  // namespace
}  // namespace dist_c10d::testing
