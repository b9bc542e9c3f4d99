// The arguments that Python and TorchScript spell differently from C++.
#pragma once

#include <concepts>
#include <utility>

#include "dist_c10d/embedding.h"
#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"

namespace dist_c10d::bindings {

using Handle = const ProcessGroup&;
using Tensor = const at::Tensor&;
using List = const Tensors&;
using Lists = const std::vector<Tensors>&;
using Sizes = const std::vector<int64_t>&;
using Text = const std::string&;
using MaybeText = const std::optional<std::string>&;
using MaybeInt = std::optional<int64_t>;

/// A dictionary, in the order of its insertions.
template <class T>
using Named = std::vector<std::pair<std::string, T>>;

/// The fields of Python's `P2POp`.
struct Message {
  std::string op;
  at::Tensor tensor;
  MaybeInt peer;
  ProcessGroup group;
  int64_t tag = 0;
  MaybeInt group_peer;
};

struct NcclOptions {
  Duration timeout;
  bool is_high_priority_stream;
};

/// What a `ProcessGroupNCCL` is made from.
struct NcclGroup : ProcessGroup {};

/// What an object that was made from a `T` holds, and hands to its methods.
template <class T>
using Held =
    std::conditional_t<std::derived_from<T, Store>, Store,
                       std::conditional_t<std::derived_from<T, ProcessGroup>, ProcessGroup, T>>;

inline int narrow_rank(int64_t rank) {
  if (!std::in_range<int>(rank)) throw InvalidArgument(rank, " is no rank");
  return static_cast<int>(rank);
}

using embedding::either_rank;
using embedding::one_rank;

/// Converts a collective's arguments. A failure is a refusal, as if the library had found it.
class Arguments {
 public:
  Arguments(const char* call, const ProcessGroup& group) : call_(call), group_(group) {}

  ReduceOp op(const std::string& name) const {
    return refusing([&] { return parse_reduce_op(name); });
  }
  Rank root(const char* name, MaybeInt global, MaybeInt in_group) const {
    return refusing([&] { return one_rank(name, global, in_group); });
  }
  /// Global rank 0 unless another is given.
  Rank root_or_first(const char* name, MaybeInt global, MaybeInt in_group) const {
    return root(name, global || in_group ? global : 0, in_group);
  }

 private:
  template <class Fn>
  auto refusing(Fn convert) const -> decltype(convert()) {
    try {
      return convert();
    } catch (const Error& error) {
      embedding::refuse_collective(call_, group_, error);
    }
  }

  const char* call_;
  const ProcessGroup& group_;
};

}  // namespace dist_c10d::bindings
