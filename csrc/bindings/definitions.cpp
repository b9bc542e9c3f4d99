// The table: the declared calls, the other functions, and the methods of `Work`.
#include "base/text.h"
#include "bindings/define.h"
#include "calls/call_spec.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::bindings {
namespace {

void define_call(Definitions& table, const DeclaredCall& call) {
  const auto declarations =
      c10::fmap(call.parameters, [](const Parameter& p) { return p.declaration; });
  const auto roles = c10::fmap(call.parameters, [](const Parameter& p) { return p.role; });
  const char* prefix = call.kind == Kind::Functional ? "functional_" : "";
  for (const char* op : {call.name, call.alias}) {
    if (op == nullptr || call.kind == Kind::Step) continue;
    table.push_back({.kind = call.kind,
                     .schema = concat(prefix, op, "(", join(declarations), ") -> ", call.result),
                     .run = call.run,
                     .is_collective = call.is_collective,
                     .call = call.name,
                     .roles = roles,
                     .is_one_way = call.marks == Marks::Received,
                     .is_cut = call.is_cut});
  }
}

void define_queries(Definitions& table) {
  Definer{table, Kind::Query}
      .add("is_initialized() -> bool", &is_initialized)
      .add("get_backend(Group group=None) -> str", &get_backend)
      .add("wait_all(Work[] works, int timeout_ms=0) -> NoneType", &wait_all);
  Definer{table, Kind::RankQuery}
      .add("get_rank(Group group=None) -> int", &get_rank)
      .add("get_world_size(Group group=None) -> int", &get_world_size)
      .add("get_group_rank(Group group, int global_rank) -> int", &get_group_rank)
      .add("get_global_rank(Group group, int group_rank) -> int", &get_global_rank)
      .add("get_process_group_ranks(Group group=None) -> int[]", &get_process_group_ranks);
}

/// Both dictionaries are in the order of the axes.
IValue make_mesh(const IValue& extents) {
  expect_type(extents.isGenericDict());
  std::vector<std::pair<std::string, int64_t>> axes;
  for (const auto& axis : extents.toGenericDict())
    axes.emplace_back(from_value<std::string>(axis.key()), from_value<int64_t>(axis.value()));
  const auto groups = new_mesh(axes);
  const c10::impl::GenericDict mesh(c10::StringType::get(), classes().at("ProcessGroup"));
  for (const auto& [name, extent] : axes) mesh.insert(name, to_value(groups.at(name)));
  return mesh;
}

void define_set_up(Definitions& table) {
  Definer{table, Kind::Method, "frontend"}.add_constructor("__init__() -> NoneType",
                                                           [] { return std::monostate(); });
  Definer{table, Kind::SetUp}
      .add(
          "new_process_group_helper(int world_size, int rank, int[] group_ranks, str backend, "
          "AnyStore store, str? group_name=None, int timeout=0) -> ProcessGroup",
          [](int64_t size, int64_t rank, const std::vector<int>& ranks, Text backend,
             const Store& store, MaybeText name, Duration timeout) {
            return new_process_group_helper(size, rank, ranks, store, {name, backend, timeout});
          })
      .add("get_process_group_by_name(str name) -> ProcessGroup", &get_process_group_by_name)
      .add("get_name_of_process_group(ProcessGroup pg) -> str", &get_name_of_process_group)
      .add(
          "init_process_group(str? backend=None, str? init_method=None, int timeout_ms=0, "
          "int world_size=-1, int rank=-1, AnyStore? store=None, "
          "str group_name='world') -> ProcessGroup",
          [](MaybeText backend, MaybeText init_method, Duration timeout, int64_t size, int64_t rank,
             const std::optional<Store>& store, Text name) {
            return init_process_group(
                {backend.value_or(""), init_method.value_or(""), timeout, size, rank, store, name});
          })
      .add(
          "new_group(int[]? ranks=None, int timeout_ms=0, str? backend=None, str? name=None, "
          "bool high_priority_stream=False, bool check_calls=False) -> ProcessGroup",
          [](const std::optional<std::vector<int>>& ranks, Duration timeout, MaybeText backend,
             MaybeText name, bool high_priority, bool check_calls) {
            return new_group(ranks ? *ranks : get_process_group_ranks(),
                             {name, backend.value_or(""), timeout, high_priority, check_calls});
          })
      .add("new_mesh(Dict(str, int) axes) -> Dict(str, ProcessGroup)", &make_mesh)
      .add("destroy_process_group(Group group=None) -> NoneType",
           [](const std::optional<ProcessGroup>& group) {
             group ? destroy_process_group(*group) : destroy_process_group();
           })
      .add("available_backends() -> str[]", &available_backends)
      .add("world_info() -> ((int, int, int, int, str, int))", [] {
        const WorldInfo info = world_info();
        return c10::ivalue::Tuple::create(info.rank, info.size, info.local_rank, info.local_size,
                                          info.master_addr, info.master_port);
      });
}

void define_work(Definitions& table) {
  Definer{table, Kind::Method, "Work"}
      .add_constructor("__init__() -> NoneType", [] { return Work(); })
      .add("wait(int timeout_ms=0) -> bool",
           [](const Work& self, Duration timeout) {
             self.wait(timeout);
             return true;
           })
      .add("wait_for(int timeout_ms) -> bool", &Work::wait_for)
      // Python objects of torchbind take their truth from this, and programs write `if work:`.
      .add("__len__() -> int", [](const Work&) { return 1; })
      .add("result() -> Tensor[]", &Work::result)
      .add("is_completed() -> bool", &Work::is_completed)
      .add("source_rank() -> int", &Work::source_rank)
      .add("get_future() -> Future(Tensor[])", &Work::get_future);
}

}  // namespace

const std::vector<Definition>& definitions() {
  // Threads may make calls during exit.
  static const auto* const all = [] {
    auto* table = new Definitions;
    for (const DeclaredCall& call : declared_calls()) define_call(*table, call);
    for (const auto define :
         {define_queries, define_set_up, define_work, define_handles, define_stores})
      define(*table);
    return table;
  }();
  return *all;
}

}  // namespace dist_c10d::bindings
