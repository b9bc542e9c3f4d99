// A call is declared once, beside the function that makes it. Its TorchScript op, its Python
// function, its place in graphs and traces, and its rule on gradients follow from the declaration.
#pragma once

#include <array>
#include <list>

#include "calls/gradient_marks.h"
#include "calls/values.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"

namespace dist_c10d {

using MaybeInt = std::optional<int64_t>;

using CallKind = bindings::Kind;
using bindings::Arg;

/// How a parameter holds its tensors.
enum class Form : uint8_t {
  Tensor,
  List,
  /// A list that only the root gives.
  RootsList,
  ListPerMember,
  /// A list for each tensor of the call's other list.
  ListPerTensor,
};

struct Parameter {
  Arg role;
  /// As a schema has it.
  std::string declaration;
  Form form = Form::Tensor;
  /// For an output: whether its old values may be read, or kept.
  bool is_updated = false;
};

Parameter reads(const char* name, Form form = Form::Tensor);
Parameter writes(const char* name, Form form = Form::Tensor);
Parameter updates(const char* name, Form form = Form::Tensor);

inline const Parameter kOp{Arg::Op, "str op='sum'"};
inline const Parameter kSrc{Arg::Src, "int? src=None"};
inline const Parameter kDst{Arg::Dst, "int? dst=None"};
inline const Parameter kGroupSrc{Arg::GroupSrc, "int? group_src=None"};
inline const Parameter kGroupDst{Arg::GroupDst, "int? group_dst=None"};
inline const Parameter kInputSplits{Arg::SplitSizes, "int[]? input_split_sizes=None"};
inline const Parameter kOutputSplits{Arg::JoinSizes, "int[]? output_split_sizes=None"};
inline const Parameter kGroup{Arg::Group, "Group group=None"};
inline const Parameter kAsync{Arg::Async, "bool async_op=False"};
inline const Parameter kTimeout{Arg::Timeout, "int timeout_ms=0"};

struct CallSpec {
  const char* name;
  std::vector<Parameter> parameters;
  const char* result = "Work?";
  CallKind kind = CallKind::InPlace;
  /// Whether it takes a place in its group's order, as a message does not.
  bool is_collective = true;
  Marks marks = Marks::AllOutputs;
  /// For a functional call: whether the shape of its result depends on the group's size.
  bool is_cut = false;
  /// A second name for its op.
  const char* alias = nullptr;
};

struct DeclaredCall : CallSpec {
  explicit DeclaredCall(CallSpec spec);

  /// By role. -1 if it has no such parameter.
  std::array<int8_t, static_cast<size_t>(Arg::Other) + 1> positions{};
  std::function<c10::IValue(const c10::IValue* arguments)> run;
};

/// A door's arguments to a call, by their roles. Each accessor may throw `WrongType`.
class Arguments {
 public:
  Arguments(const DeclaredCall& call, const c10::IValue* values) : call_(call), values_(values) {}

  bool has(Arg role) const { return position(role) >= 0; }
  template <class T>
  decltype(auto) get(Arg role) const {
    return bindings::from_value<T>(values_[position(role)]);
  }

  const at::Tensor& input() const { return get<at::Tensor>(Arg::Input); }
  const at::Tensor& output() const { return get<at::Tensor>(Arg::Output); }
  Tensors inputs() const { return get<Tensors>(Arg::Input); }
  Tensors outputs() const { return get<Tensors>(Arg::Output); }
  auto input_lists() const { return get<std::vector<Tensors>>(Arg::Input); }
  auto output_lists() const { return get<std::vector<Tensors>>(Arg::Output); }
  auto sizes(Arg role) const { return get<std::vector<int64_t>>(role); }
  int64_t number() const { return get<int64_t>(Arg::Number); }
  ProcessGroup group() const { return get<ProcessGroup>(Arg::Group); }
  Duration timeout() const { return get<Duration>(Arg::Timeout); }
  bool is_async() const { return has(Arg::Async) && get<bool>(Arg::Async); }
  CallOptions options() const { return {group(), is_async(), timeout()}; }
  MessageOptions message_options() const { return {group(), number(), timeout()}; }

  // Where these find a bad value, a collective leaves a refusal in its place.
  ReduceOp op() const;
  std::optional<Rank> src_if_any() const { return peer(Arg::Src, Arg::GroupSrc); }
  std::optional<Rank> dst_if_any() const { return peer(Arg::Dst, Arg::GroupDst); }
  Rank src() const { return required(src_if_any(), Arg::Src); }
  Rank dst() const { return required(dst_if_any(), Arg::Dst); }

 private:
  int8_t position(Arg role) const { return call_.positions[static_cast<size_t>(role)]; }
  std::optional<Rank> peer(Arg global, Arg in_group) const;
  Rank required(std::optional<Rank> peer, Arg role) const;
  [[noreturn]] void refuse(const Error& error) const;

  const DeclaredCall& call_;
  const c10::IValue* values_;
};

using Given = const Arguments&;

/// The member that `src` or `group_src` names, if either does; likewise with another `name`.
std::optional<Rank> either_rank(std::string_view name, MaybeInt global, MaybeInt in_group);

/// All that have been declared, which is done as the library loads.
std::list<DeclaredCall>& declared_calls();

/// `fn(arguments)` makes the call.
template <class Fn>
const CallSpec& declare(CallSpec spec, Fn fn) {
  DeclaredCall& call = declared_calls().emplace_back(std::move(spec));
  call.run = [&call, fn](const c10::IValue* values) {
    const Arguments arguments(call, values);
    if constexpr (std::is_same_v<decltype(fn(arguments)), Work>) {
      Work work = fn(arguments);
      const bool has_blocked = arguments.has(Arg::Async) && !arguments.get<bool>(Arg::Async);
      return has_blocked ? c10::IValue() : bindings::to_value(std::move(work));
    } else {
      return bindings::result_of([&] { return fn(arguments); });
    }
  };
  return call;
}

}  // namespace dist_c10d
