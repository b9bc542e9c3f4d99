#include "backend/c10d/operands.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <array>

#include "backend/block_view.h"

namespace dist_c10d {
namespace {

bool is_common(at::ScalarType dtype) {
  constexpr std::array kCommon = {at::kByte, at::kChar,     at::kInt,   at::kLong,
                                  at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  return std::ranges::count(kCommon, dtype) != 0;
}

bool is_view_of(const at::Tensor& tensor, const Block& block) {
  return tensor.const_data_ptr() == block.bytes.data();
}

}  // namespace

at::Tensor movable_view(const Block& block) {
  const at::Tensor view = view_of(block);
  return is_common(view.scalar_type()) ? view : flat(view).view(at::kByte);
}

c10d::ReduceOp Operands::op() const {
  if (const at::Tensor* factor = call_.premultiplier) {
    c10d::ReduceOp op;
    op.op_ = c10d::ReduceOp::PREMUL_SUM;
    using Factor = c10d::NCCLPreMulSumSupplement;
    const at::ScalarType dtype =
        c10::isFloat8Type(call_.dtype) ? at::kFloat : c10::toRealValueType(call_.dtype);
    op.supplement_ = factor->is_cpu() ? c10::make_intrusive<Factor>(factor->item<double>())
                                      : c10::make_intrusive<Factor>(factor->to(dtype));
    return op;
  }
  const bool is_or = call_.dtype == at::kBool && call_.op == ReduceOp::Sum;
  static_assert(static_cast<int>(ReduceOp::BitXor) == c10d::ReduceOp::BXOR, "the same order");
  return static_cast<c10d::ReduceOp::RedOpType>(is_or ? ReduceOp::Max : call_.op);
}

at::Tensor Operands::of(const Block& block) const {
  const at::Tensor view = view_of(block);
  if (view.is_complex()) return at::view_as_real(view);
  if (call_.dtype == at::kBool) return flat(view).view(at::kByte);
  if (call_.dtype == at::kShort || call_.dtype == at::kUInt16) return view.to(at::kInt);
  if (call_.dtype == at::kUInt32) return view.to(at::kLong);
  if (call_.dtype == at::kUInt64) {
    // As int64 it wraps alike, and with its top bit flipped it compares alike.
    const at::Tensor bits = flat(view).view(at::kLong);
    return compares_uint64() ? bits.bitwise_xor(INT64_MIN) : bits;
  }
  return c10::isFloat8Type(call_.dtype) ? view.to(at::kFloat) : view;
}

at::Tensor Operands::accumulator(const Block& input, const Block& output) const {
  at::Tensor values = of(input);
  if (input.is(output) || !is_view_of(values, input)) return values;
  return output.tensor != nullptr ? of(output).view_as(values).copy_(values) : values.clone();
}

void Operands::store(const at::Tensor& result, const Block& block) const {
  if (block.size() == 0 || is_view_of(result, block)) return;
  if (compares_uint64()) result.bitwise_xor_(INT64_MIN);
  const at::Tensor target = flat(view_of(block));
  const bool same_bytes = result.nbytes() == block.size();
  (same_bytes ? target.view(result.scalar_type()) : target).copy_(flat(result));
}

bool Operands::compares_uint64() const {
  return call_.dtype == at::kUInt64 && (call_.op == ReduceOp::Min || call_.op == ReduceOp::Max);
}

}  // namespace dist_c10d
