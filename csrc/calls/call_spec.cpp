#include "calls/call_spec.h"

#include <ATen/core/jit_type.h>

#include "dist_c10d/embedding.h"

namespace dist_c10d {
namespace bindings {
namespace {

IValue new_object(const c10::ClassTypePtr& type, IValue capsule) {
  auto object = c10::ivalue::Object::create(type, 1);
  object->setSlot(0, std::move(capsule));
  return object;
}

}  // namespace

const std::map<std::string, c10::ClassTypePtr>& classes() {
  // Objects may outlive statics.
  static const auto* const types = [] {
    auto* all = new std::map<std::string, c10::ClassTypePtr>;
    for (const std::string name :
         {"Work", "ProcessGroup", "ProcessGroupNCCL", "ProcessGroupNCCLOptions", "frontend",
          "Store", "FileStore", "HashStore", "PrefixStore", "TCPStore"}) {
      (*all)[name] = c10::ClassType::create("__torch__.torch.classes.dist_c10d." + name, {});
      (*all)[name]->addAttribute("capsule", c10::CapsuleType::get());
    }
    // A wait writes the call's tensors. The optimiser knows that only of an object that may hold
    // one.
    all->at("Work")->unsafeChangeAttributeType(
        "capsule", c10::UnionType::create({c10::CapsuleType::get(), c10::TensorType::get()}));
    return all;
  }();
  return *types;
}

IValue to_value(ProcessGroup handle) {
  static const c10::ClassTypePtr& type = classes().at("ProcessGroup");
  return new_object(type, capsule_of(std::move(handle)));
}

IValue to_value(Store store) {
  return new_object(classes().at("Store"), capsule_of(std::move(store)));
}

IValue to_value(Work work) {
  static const c10::ClassTypePtr& type = classes().at("Work");
  return new_object(type, capsule_of(std::move(work)));
}

IValue to_value(const std::vector<Work>& works) {
  const c10::impl::GenericList list(classes().at("Work"));
  for (const Work& work : works) list.push_back(to_value(work));
  return list;
}

ProcessGroup to_handle(const IValue& value) {
  if (value.isNone()) return {};
  if (value.isString()) return value.toStringRef();
  return contents_of<ProcessGroup>(value);
}

std::string_view to_string(Arg role) {
  static constexpr std::array<std::string_view, static_cast<size_t>(Arg::Other) + 1> kNames = {
      "output",    "input",  "op",        "src",         "group_src", "dst",
      "group_dst", "number", "split_dim", "split_sizes", "join_dim",  "join_sizes",
      "counts",    "group",  "async_op",  "timeout",     "other"};
  return kNames[static_cast<size_t>(role)];
}

}  // namespace bindings

Parameter reads(const char* name, Form form) {
  const char* type = form == Form::Tensor      ? "Tensor "
                     : form == Form::List      ? "Tensor[] "
                     : form == Form::RootsList ? "Tensor[]? "
                                               : "Tensor[][] ";
  return {Arg::Input, concat(type, name, form == Form::RootsList ? "=None" : ""), form};
}

Parameter writes(const char* name, Form form) {
  return {Arg::Output, reads(name, form).declaration, form};
}

Parameter updates(const char* name, Form form) {
  return {Arg::Output, reads(name, form).declaration, form, /*is_updated=*/true};
}

DeclaredCall::DeclaredCall(CallSpec spec) : CallSpec(std::move(spec)) {
  positions.fill(-1);
  for (int8_t i = 0; const Parameter& parameter : parameters)
    positions[static_cast<size_t>(parameter.role)] = i++;
}

std::list<DeclaredCall>& declared_calls() {
  static auto* const calls = new std::list<DeclaredCall>;  // Threads may make calls during exit.
  return *calls;
}

std::optional<Rank> either_rank(std::string_view name, MaybeInt global, MaybeInt in_group) {
  if (global && in_group) throw InvalidArgument("give ", name, " or group_", name, ", not both");
  if (in_group) return group_rank(*in_group);
  return global;
}

ReduceOp Arguments::op() const try {
  return parse_reduce_op(get<std::string>(Arg::Op));
} catch (const Error& error) {
  refuse(error);
}

std::optional<Rank> Arguments::peer(Arg global, Arg in_group) const try {
  return either_rank(to_string(global), get<MaybeInt>(global), get<MaybeInt>(in_group));
} catch (const Error& error) {
  refuse(error);
}

Rank Arguments::required(std::optional<Rank> peer, Arg role) const {
  if (!peer) refuse(InvalidArgument("give ", to_string(role), " or group_", to_string(role)));
  return *peer;
}

void Arguments::refuse(const Error& error) const {
  if (!call_.is_collective) throw_error(error.kind(), error.detail());
  embedding::refuse_collective(call_.name, group(), error);
}

}  // namespace dist_c10d
