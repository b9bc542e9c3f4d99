#include "nccl/arithmetic.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstring>

namespace cuda_double {
namespace {

/// Calls `visit` with a value of the type.
template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  // NOLINTBEGIN(bugprone-branch-clone): the types differ.
  switch (type) {
    case ncclInt8: return visit(int8_t());
    case ncclUint8: return visit(uint8_t());
    case ncclInt32: return visit(int32_t());
    case ncclUint32: return visit(uint32_t());
    case ncclInt64: return visit(int64_t());
    case ncclUint64: return visit(uint64_t());
    case ncclFloat16: return visit(c10::Half());
    case ncclFloat32: return visit(float());
    case ncclFloat64: return visit(double());
    case ncclBfloat16: return visit(c10::BFloat16());
    case ncclFloat8e4m3: return visit(c10::Float8_e4m3fn());
    case ncclFloat8e5m2: return visit(c10::Float8_e5m2());
    default: throw ncclInvalidArgument;
  }
  // NOLINTEND(bugprone-branch-clone)
}

template <class T, class Byte>
std::span<T> as(std::span<Byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

template <class T>
T apply(ncclRedOp_t op, T a, T b) {
  // Unsigned, so that integers wrap.
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  switch (op) {
    case ncclProd: return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
    // As fmin and fmax do, they prefer any number to a NaN.
    case ncclMin: return b < a || std::isnan(static_cast<double>(a)) ? b : a;
    case ncclMax: return a < b || std::isnan(static_cast<double>(a)) ? b : a;
    default: return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
  }
}

}  // namespace

size_t width_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof(value); });
}

std::vector<std::byte> Reduction::contribution(std::span<const std::byte> input,
                                               int members) const {
  std::vector<std::byte> scaled(input.begin(), input.end());
  with_type(type, [&]<class T>(T factor) {
    if (premultiplier) {
      const void* on_device = premultiplier->on_device;
      std::memcpy(static_cast<void*>(&factor), on_device ? on_device : &premultiplier->immediate,
                  sizeof(T));
    } else if (op == ncclAvg && !std::is_integral_v<T>) {
      factor = static_cast<T>(1.0 / members);
    } else {
      return;
    }
    for (T& value : as<T>(std::span(scaled))) value = apply(ncclProd, value, factor);
  });
  return scaled;
}

void Reduction::combine(std::span<const std::byte> parts, std::span<std::byte> result) const {
  if (result.empty()) return;
  with_type(type, [&]<class T>(T) {
    const auto values = as<const T>(parts);
    const auto totals = as<T>(result);
    const size_t members = values.size() / totals.size();
    for (size_t i = 0; i < totals.size(); ++i) {
      T total = values[(members - 1) * totals.size() + i];
      for (size_t r = members - 1; r-- > 0;)
        total = apply(op, total, values[r * totals.size() + i]);
      if constexpr (std::is_integral_v<T>) total /= op == ncclAvg ? static_cast<T>(members) : 1;
      totals[i] = total;
    }
  });
}

}  // namespace cuda_double
