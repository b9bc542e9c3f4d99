// The failure paths that threads can reach, so that the sanitizers see them. Deaths and signals
// need processes, and are in the Python suite.
#include <ATen/ATen.h>

#include <latch>
#include <thread>

#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

using namespace std::chrono_literals;

using Faults = OnCpuBackends;
RUN_ON_CPU_BACKENDS(Faults);

int sum_of_ones() {
  const at::Tensor x = at::ones({}, at::kInt);
  all_reduce(x);
  return x.item<int>();
}

TEST_P(Faults, AMismatchWritesNothingAndARebuildRecovers) {
  run_local(
      [](int rank) {
        const at::Tensor x = at::ones({rank == 2 ? 4 : 400'000});
        EXPECT_TRUE(throws<Mismatch>([&] { all_reduce(x); }, "of 4 Float"));
        EXPECT_TRUE(x.eq(1).all().item<bool>());
        EXPECT_EQ(ProcessGroup().error(), ErrorKind::Mismatch);
        ProcessGroup().rebuild();
        EXPECT_EQ(sum_of_ones(), 3);
      },
      3, GetParam());
}

TEST_P(Faults, ATimeoutNamesTheAbsentRankAndShrinkDropsIt) {
  std::latch timed_out(2);
  run_local(
      [&](int rank) {
        if (rank == 1) return timed_out.wait();
        const Work work = all_reduce(at::ones({8}), ReduceOp::Sum, {.async_op = true});
        EXPECT_TRUE(throws<Timeout>([&] { work.wait(500ms); }, "rank 1 (pid"));
        timed_out.count_down();
        EXPECT_EQ(ProcessGroup().failed_ranks(), std::vector{1});
        ProcessGroup().shrink({1});
        EXPECT_EQ(get_rank(), rank / 2);
        EXPECT_EQ(sum_of_ones(), 2);
      },
      3, GetParam());
}

TEST_P(Faults, AnAbortEndsEveryKindOfPendingCall) {
  std::latch started(2);
  run_local(
      [&](int rank) {
        std::vector<Work> works;
        if (rank == 0) {
          works = {all_reduce(at::ones({1 << 20}), ReduceOp::Sum, {.async_op = true}),
                   barrier({.async_op = true}), irecv(at::ones({4})),
                   isend(at::ones({1 << 20}), 1)};
        }
        started.arrive_and_wait();
        if (rank == 1) ProcessGroup().abort();
        for (const Work& work : works)
          EXPECT_TRUE(throws<Aborted>([&] { work.wait(); }, "rank 1 (pid"));
        EXPECT_TRUE(throws<Aborted>([] { barrier(); }));
      },
      2, GetParam());
}

TEST_P(Faults, AMemberThatLeftFailsOnlyTheCallsThatNeedIt) {
  std::latch left(1);
  std::latch exchanged(2);
  run_local(
      [&](int rank) {
        if (rank == 2) {
          destroy_process_group();
          return left.count_down();
        }
        left.wait();
        const at::Tensor x = at::full({}, rank);
        send_recv(x, 1 - rank, x, 1 - rank);
        EXPECT_EQ(x.item<int>(), 1 - rank);
        exchanged.arrive_and_wait();
        EXPECT_TRUE(throws<PeerLost>([] { barrier(); }, "rank 2 (pid"));
      },
      3, GetParam());
}

TEST_P(Faults, ARefusalByAllIsHarmlessAndByOneIsAMismatch) {
  run_local(
      [](int rank) {
        const auto refuse = [] { all_reduce(at::ones({1}).expand({64})); };
        EXPECT_TRUE(throws<InvalidArgument>(refuse, "overlaps itself"));
        EXPECT_EQ(sum_of_ones(), 2);
        if (rank == 0) {
          EXPECT_TRUE(throws<InvalidArgument>(refuse));
        }
        EXPECT_TRUE(throws<Mismatch>(sum_of_ones, "refused all_reduce"));
      },
      2, GetParam());
}

TEST_P(Faults, ReceivesThatNobodyMatchesDoNotHoldUpTheEnd) {
  run_local(
      [](int) {
        const Work work = irecv(at::ones({1}));
        barrier();
        destroy_process_group();
        EXPECT_TRUE(throws<PeerLost>([&] { work.wait(); }));
      },
      2, GetParam());
}

}  // namespace
}  // namespace dist_c10d::testing
