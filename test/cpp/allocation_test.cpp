// A small blocking call on shared memory allocates nothing, and stays on the caller's thread.
#include <ATen/ATen.h>

#include <cstdlib>
#include <thread>

#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/observe.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "support.h"

namespace {
thread_local int64_t allocations = 0;
}

#if !defined(__SANITIZE_ADDRESS__)  // It has allocation functions of its own.
// Every tensor is counted too, since its TensorImpl comes from here.
[[gnu::visibility("default"), gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*size*/) noexcept {
  std::free(memory);
}
#endif

namespace dist_c10d::testing {
namespace {

TEST(SmallCalls, AllocateNothing) {
  const int64_t at_start = allocations;
  at::ones({1});
  if (allocations == at_start)
    GTEST_SKIP() << "allocations cannot be counted under AddressSanitizer";

  run_local(
      [](int rank) {
        const at::Tensor part = at::zeros({8});
        const at::Tensor whole = at::zeros({16});
        const at::Tensor other = at::zeros({16});
        const Tensors list = other.split(8);
        const auto make_calls = [&] {
          barrier();
          all_reduce(part);
          reduce(part, 0);
          broadcast(part, 1);
          all_gather(list, part);
          all_gather_into_tensor(whole, part);
          reduce_scatter_tensor(part, whole);
          all_to_all_single(other, whole);
          all_to_all_single(whole, whole);
          rank == 0 ? send(part, 1) : void(recv(part, 0));
        };
        make_calls();
        const int64_t before = allocations;
        for (int round = 0; round < 100; ++round) make_calls();
        EXPECT_EQ(allocations - before, 0);
      },
      2, "shm");
}

using BlockingCalls = OnCpuBackends;
RUN_ON_CPU_BACKENDS(BlockingCalls);

TEST_P(BlockingCalls, RunOnTheCallersThread) {
  run_local(
      [](int) {
        std::thread::id ran_on;
        const auto remove =
            on_completion({}, [&](const CompletedCall&) { ran_on = std::this_thread::get_id(); });
        all_reduce(at::ones({8}));
        remove();
        EXPECT_EQ(ran_on, std::this_thread::get_id());
      },
      2, GetParam());
}

}  // namespace
}  // namespace dist_c10d::testing
