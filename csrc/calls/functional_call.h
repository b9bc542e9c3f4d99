// A functional call as a value, with its checks, its shape and its adjoint. They hold for symbolic
// sizes too, so that eager calls and compiled graphs differ only in their `Mover`.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

enum class FunctionalKind : uint8_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  Broadcast,
  /// The sum on the root, and zeros on the others.
  SumToRoot,
  AllToAll,
  ShardDimAllToAll,
  CopyToGroup,
  ReduceFromGroup,
  GatherFromGroup,
  /// This member's part of a tensor that all have.
  SliceForGroup,
  SendRecv,
  /// An `AllToAll` whose sizes the members have told each other.
  Exchange,
};

/// What all calls of one kind have in common.
struct FunctionalTraits {
  const char* name;
  FunctionalKind adjoint;
  bool reduces = false;
  /// It takes a place in the group's order.
  bool is_collective = true;
  /// What errors call the sizes of each cut. Null if there is no such cut.
  const char* split = nullptr;
  const char* join = nullptr;
};

FunctionalKind functional_kind_named(std::string_view name);

/// One extent for each member.
using Parts = c10::SmallVector<c10::SymInt, 8>;

/// A division of one dimension among the members. With no sizes, the parts are equal.
struct Cut {
  int64_t dim = 0;
  Parts sizes;
};

/// A member's group rank, and the group's size. A graph that is for any member has the rank -1.
struct Place {
  int rank;
  int size;
};

/// A call's dimensions and parts, checked against its input.
struct Shapes {
  int64_t split_dim = 0;
  int64_t join_dim = 0;
  Parts sent;
  Parts received;
  c10::SymDimVector result;
};

/// Keeps a backward pass from being paired with the next forward one of a member that skipped it.
inline constexpr std::string_view kGradientLabel = "a gradient";

struct FunctionalCall {
  FunctionalKind kind;
  ReduceOp op = ReduceOp::Sum;
  /// The root, or the other ends of a `SendRecv`.
  std::optional<Rank> src;
  std::optional<Rank> dst;
  /// How the input is divided among the members, and how the result is made of theirs.
  Cut split;
  Cut join;

  /// Whether it carries a gradient or a tangent.
  bool is_derivative = false;
  /// The leading dimensions that vmap and forward mode have added, which the cuts do not count.
  int64_t batch_dims = 0;
  /// What those are, and whether it is a gradient, in words on which the members must agree.
  std::string batching;

  void add_label(std::string_view words);
  const FunctionalTraits& traits() const;
  /// Throws `InvalidArgument` unless the call can be made with `x`.
  Shapes check(const at::Tensor& x, Place place) const;
  /// The part of that which needs no tensor.
  void check_op() const;
  /// Where its op differs, the gradient must first be divided by the group's size.
  FunctionalCall adjoint() const;
};

/// Checks a call and computes its result, unseen by autograd.
using Mover = at::Tensor (*)(const FunctionalCall& call, const at::Tensor& x,
                             const ProcessGroup& group);

/// For a failure outside `collective`: leaves a refusal in the call's place, and throws.
[[noreturn]] void refuse(const FunctionalCall& call, const ProcessGroup& group, const Error& error);

}  // namespace dist_c10d
