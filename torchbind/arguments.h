// The arguments that TorchScript spells differently from C++.
#pragma once

#include "dist_c10d/embedding.h"
#include "dist_c10d/process_group.h"

namespace dist_c10d::torchbind {

using MaybeInt = std::optional<int64_t>;

/// The member that `src` or `group_src` names, if either does; likewise with `dst`.
inline std::optional<Rank> either_rank(const char* name, MaybeInt global, MaybeInt in_group) {
  if (global && in_group) throw InvalidArgument("give ", name, " or group_", name, ", not both");
  if (in_group) return group_rank(*in_group);
  return global;
}

inline Rank one_rank(const char* name, MaybeInt global, MaybeInt in_group) {
  if (const auto rank = either_rank(name, global, in_group)) return *rank;
  throw InvalidArgument("give ", name, " or group_", name);
}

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

}  // namespace dist_c10d::torchbind
