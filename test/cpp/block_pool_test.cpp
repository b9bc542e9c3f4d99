#include "base/block_pool.h"

#include <ATen/ATen.h>

#include "dist_c10d/functional.h"
#include "dist_c10d/run_local.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

using namespace block_pool;

TEST(BlockPool, AlignsAsTorchDoes) {
  for (const size_t bytes : {size_t{1}, size_t{100}, size_t{65535}, size_t{65536}, kMiB + 1}) {
    void* data = take(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % c10::gAlignment, 0) << bytes;
    std::memset(data, 1, bytes);
    give_back(data);
  }
}

TEST(BlockPool, KeepsNoMoreThanItsBounds) {
  const auto kept_of = [](size_t count, size_t bytes) {
    clear();
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = take(bytes);
    for (void* block : blocks) give_back(block);
    return bytes_kept();
  };
  EXPECT_EQ(kept_of(kMostBlocksKept + 3, kMiB), kMostBlocksKept * kMiB);
  EXPECT_EQ(kept_of(3, kMostBytesKept / 2), kMostBytesKept);
  EXPECT_EQ(kept_of(1, kMostBytesKept + 1), 0);
}

TEST(BlockPool, ServesLargeResultsAgainOnlyOnceTheyAreFreed) {
  run_local(
      [](int) {
        const at::Tensor x = at::ones({kMiB});
        at::Tensor first = functional::all_reduce(x);
        const at::Tensor second = functional::all_reduce(x * 2);
        EXPECT_TRUE(first.equal(x));
        const void* place = first.data_ptr();
        first.reset();
        EXPECT_GE(bytes_kept(), x.nbytes());
        const at::Tensor third = functional::all_reduce(x * 3);
        EXPECT_EQ(third.data_ptr(), place);
        EXPECT_TRUE(second.equal(x * 2) && third.equal(x * 3));
      },
      1, "shm");
  EXPECT_EQ(bytes_kept(), 0);
}

}  // namespace
}  // namespace dist_c10d::testing
