// What the reduction kernels compute.
#include "backend/cpu/kernel.h"

#include <ATen/ATen.h>

#include "backend/cpu/reduce.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

at::Tensor every_bit_pattern(at::ScalarType dtype) {
  return at::arange(1 << 16, at::kInt)
      .to(at::kShort)
      .view(dtype)
      .index_select(0, at::randperm(1 << 16));
}

template <class Reduce>
void expect_rounding_once(at::ScalarType dtype, Reduce reduce) {
  at::manual_seed(7);
  const std::vector operands = {every_bit_pattern(dtype), every_bit_pattern(dtype),
                                every_bit_pattern(dtype)};
  const at::Tensor a = operands[0].to(at::kFloat);
  const at::Tensor b = operands[1].to(at::kFloat);
  const at::Tensor c = operands[2].to(at::kFloat);
  const std::map<ReduceOp, at::Tensor> expected = {
      {ReduceOp::Sum, a + b + c},
      {ReduceOp::Avg, (a + b + c) / at::full_like(a, 3)},
      {ReduceOp::Product, a * b * c},
      {ReduceOp::Min, a.minimum(b).minimum(c)},
      {ReduceOp::Max, a.maximum(b).maximum(c)}};
  const auto bytes_of = [](const at::Tensor& dense) {
    return Bytes(static_cast<std::byte*>(dense.data_ptr()), dense.nbytes());
  };
  std::vector<const std::byte*> data;
  data.reserve(operands.size());
  for (const at::Tensor& operand : operands) data.push_back(bytes_of(operand).data());
  for (const auto& [op, wide] : expected) {
    const at::Tensor result = at::empty({wide.numel() - 3}, dtype);  // It ends inside a stride.
    reduce(data, bytes_of(result), op);
    const at::Tensor rounded = wide.narrow(0, 0, result.numel()).to(dtype);
    EXPECT_TRUE(at::allclose(result, rounded, 0, 0, /*equal_nan=*/true))
        << to_string(op) << " of " << dtype;
  }
}

TEST(Kernels, SixteenBitFloatsRoundOnceForEveryBitPattern) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    expect_rounding_once(dtype, [&](const auto& data, Bytes result, ReduceOp op) {
      reduce_in_order(data, result, dtype, op);
    });
  }
}

void expect_rounding_once_from(Kernel run, at::ScalarType dtype) {
  expect_rounding_once(dtype, [run](const auto& data, Bytes result, ReduceOp op) {
    run({data.data(), data.size(), result.data(), result.size(), op});
  });
}

TEST(Kernels, ThePortableKernelAgrees) {
  expect_rounding_once_from(kernel<BFloat16>, at::kBFloat16);
}

#if defined(__x86_64__)
TEST(Kernels, TheAvx2KernelsAgree) {
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "this processor lacks AVX2";
  expect_rounding_once_from(kAvx2Kernels.float16, at::kHalf);
  expect_rounding_once_from(kAvx2Kernels.bfloat16, at::kBFloat16);
}
#endif

}  // namespace
}  // namespace dist_c10d::testing
