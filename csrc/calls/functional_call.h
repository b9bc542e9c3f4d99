// A functional call as a value, with its checks, its shape and its adjoint. They hold for symbolic
// sizes too, so that eager calls and compiled graphs differ only in their `Mover`.
#pragma once

#include "calls/call.h"

namespace dist_c10d {

struct FunctionalCall;
struct Operands;

/// Checks a call and computes its result, unseen by autograd.
using Mover = at::Tensor (*)(const FunctionalCall& call, const at::Tensor& x,
                             const ProcessGroup& group);

/// The declaration of a functional call.
struct FunctionalSpec {
  const char* name;
  /// Those after `x`. With none, it is only another call's adjoint or part.
  std::vector<Parameter> parameters;
  const char* adjoint;
  /// The shape rule: whether the input is divided among the members, and whether the result is made
  /// of their parts. These are what errors call the sizes of each, or null.
  const char* split = nullptr;
  const char* join = nullptr;
  bool reduces = false;
  /// What fills the result of a collective.
  Work (*job)(const Operands& operands) = nullptr;
  /// For a call that takes no place in the group's order, and has no job.
  Mover compute = nullptr;
};

const FunctionalSpec& declare(FunctionalSpec spec);
const FunctionalSpec& functional_named(std::string_view name);

/// One extent for each member.
using Parts = c10::SmallVector<c10::SymInt, 8>;

/// A division of one dimension among the members. With no sizes, the parts are equal.
struct Cut {
  int64_t dim = 0;
  Parts sizes;
};

inline Cut cut(int64_t dim, at::IntArrayRef sizes = {}) {
  return {dim, {sizes.begin(), sizes.end()}};
}

/// A member's group rank, and the group's size. A graph that is for any member has the rank -1.
struct Place {
  int rank;
  int size;
};

/// Divides `extent` among the members, and leaves this one's part in it.
Parts divide_among(Place place, c10::SymInt& extent, c10::SymIntArrayRef sizes, const char* what);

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
  const FunctionalSpec* spec;
  ReduceOp op = ReduceOp::Sum;
  /// The root, or the other ends of a message.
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
  /// Throws `InvalidArgument` unless the call can be made with `x`.
  Shapes check(const at::Tensor& x, Place place) const;
  /// The part of that which needs no tensor.
  void check_op() const;
  /// Where its op differs, the gradient must first be divided by the group's size.
  FunctionalCall adjoint() const;
};

/// A collective that has passed its checks, and the room for its result.
struct Operands {
  Call& call;
  const FunctionalCall& functional;
  const Shapes& shapes;
  const at::Tensor& x;
  const at::Tensor& result;

  /// As `Call::run`.
  template <class Job, class... Args>
  Work run(Job /*job*/, const Args&... args) const {
    const auto job = [](Stage& stage, std::string_view batching, const Args&... args) {
      stage.label(batching);
      Job()(stage, args...);
    };
    return call.run(job, std::string_view(functional.batching), args...);
  }
};

/// The `Mover` of calls that run now.
at::Tensor out_of_place(const FunctionalCall& call, const at::Tensor& x, const ProcessGroup& group);

/// `move(call, x, group)`, with whatever derivatives and batches `x` has.
at::Tensor with_derivatives(const FunctionalCall& call, const at::Tensor& x,
                            const ProcessGroup& group, Mover move = out_of_place);

/// The job of `all_to_all_single`.
Work all_to_all_job(const Operands& operands);

/// For a failure outside `collective`: leaves a refusal in the call's place, and throws.
[[noreturn]] void refuse(const FunctionalCall& call, const ProcessGroup& group, const Error& error);

}  // namespace dist_c10d
