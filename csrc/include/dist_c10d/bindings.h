// Every function and method that an interpreter can call, as one table. TorchScript's ops and
// methods are one loop over it, and Python's functions are another.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <map>

#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"

namespace dist_c10d::bindings {

/// What a parameter means to its call, whatever it is named.
enum class Arg : uint8_t {
  Output,
  Input,
  Op,
  Src,
  GroupSrc,
  Dst,
  GroupDst,
  /// A message's tag, which of several tensors is the root's, or an exchange's number of rows.
  Number,
  /// How the input is divided among the members, and how the output is made of their parts.
  SplitDim,
  SplitSizes,
  JoinDim,
  JoinSizes,
  /// The sizes, in a tensor.
  Counts,
  Group,
  Async,
  Timeout,
  Other,
};

/// Such as "group_src".
DIST_C10D_API std::string_view to_string(Arg role);

/// Which doors offer a definition. All but methods and functional calls are methods of `frontend`.
enum class Kind : uint8_t {
  Method,
  /// A function that has no op.
  SetUp,
  /// An op that no trace or graph records.
  Query,
  /// Its answer becomes a constant of a trace or a graph, which checks it.
  RankQuery,
  /// A call that graphs cannot hold.
  Eager,
  InPlace,
  Functional,
  /// A part of a call, which only graphs make by itself. It is not in the table.
  Step,
};

struct Definition {
  Kind kind;
  /// The class of a method.
  std::string owner;
  /// In TorchScript's form, without `self`. Our classes go by their short names, `Group` is a
  /// handle, a name or None, and `AnyStore` is any store. Saved models depend on it.
  std::string schema;
  /// Takes one value for each parameter, after the object of a method.
  std::function<c10::IValue(const c10::IValue* arguments)> run;
  /// Whether it takes a place in its group's order.
  bool is_collective = false;

  // The rest is for the calls of a group, and follows from their declarations.

  /// Its name in errors and in graphs.
  std::string call;
  std::vector<Arg> roles;
  /// Whether members receive without sending anything in exchange.
  bool is_one_way = false;
  /// Whether the shape of its result depends on the group's size.
  bool is_cut = false;
};

DIST_C10D_API const std::vector<Definition>& definitions();

/// The classes, by their short names. Their types have no methods until a door adds them.
DIST_C10D_API const std::map<std::string, c10::ClassTypePtr>& classes();

/// What `run` throws for an argument of another type, before it has done anything.
struct DIST_C10D_API WrongType : std::exception {};

DIST_C10D_API c10::IValue to_value(ProcessGroup handle);
DIST_C10D_API c10::IValue to_value(Store store);
/// From a handle, a name or None.
DIST_C10D_API ProcessGroup to_handle(const c10::IValue& value);

/// Runs `load`, and returns the handles that it unpickles.
DIST_C10D_API std::vector<ProcessGroup> handles_loaded_by(const std::function<void()>& load);
/// Runs `load`, then does `bind_to_live_groups` to the handles that it has unpickled.
DIST_C10D_API void load_with_live_groups(const std::map<std::string, std::string>& renames,
                                         bool creates, const std::function<void()>& load);

}  // namespace dist_c10d::bindings
