#include "dist_c10d/c_api.h"

#include "dist_c10d/all_gather_start.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/setup.h"
#include "dist_c10d/sharded.h"

struct dist_c10d_sharded : dist_c10d::ShardedModel {};

namespace {

using namespace dist_c10d;

static_assert(DIST_C10D_STORE_ERROR == static_cast<int>(ErrorKind::StoreError) + 1);

thread_local int last_kind = DIST_C10D_OK;
thread_local std::string last_text;

int status_of(const auto& call) {
  try {
    call();
    return DIST_C10D_OK;
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    last_kind = ours != nullptr ? static_cast<int>(ours->kind()) + 1 : DIST_C10D_OTHER_ERROR;
    last_text = message_of(error);
  } catch (const embedding::Interrupt&) {
    last_kind = DIST_C10D_ABORTED;
    last_text = "[dist_c10d:Aborted] the call was interrupted";
  }
  return last_kind;
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument(name, " is NULL");
  return pointer;
}

ProcessGroup named(const char* group) { return group == nullptr ? ProcessGroup() : group; }
std::string or_auto(const char* backend) { return backend == nullptr ? "auto" : backend; }

void collect_tensors(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) collect_tensors(item, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect_tensors(item, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) collect_tensors(entry.value(), tensors);
  } else if (!value.isNone()) {
    throw InvalidArgument("the result has a ", value.tagKind(), ", and C takes only tensors");
  }
}

}  // namespace

int dist_c10d_init(const char* backend, int64_t timeout_ms) {
  return status_of(
      [&] { init_process_group({.backend = or_auto(backend), .timeout = Duration(timeout_ms)}); });
}

int dist_c10d_init_from_all_gather(int rank, int size, dist_c10d_all_gather all_gather,
                                   void* context, const char* backend, int64_t timeout_ms) {
  const auto checked = [&](const void* own, void* all, size_t bytes) {
    if (const int status = required(all_gather, "all_gather")(own, all, bytes, context))
      throw StoreError("the program's all-gather returned ", status);
  };
  return status_of(
      [&] { init_from_all_gather(rank, size, checked, {or_auto(backend), Duration(timeout_ms)}); });
}

int dist_c10d_new_group(const char* name, const int* ranks, int count) {
  return status_of([&] {
    if (count < 1) throw InvalidArgument("a group cannot have ", count, " members");
    required(ranks, "ranks");
    new_group({ranks, ranks + count}, {.name = required(name, "name")});
  });
}

int dist_c10d_destroy(const char* group) {
  return status_of(
      [&] { group == nullptr ? destroy_process_group() : destroy_process_group(group); });
}

int dist_c10d_get_rank(const char* group, int* rank) {
  return status_of([&] { *required(rank, "rank") = named(group).rank(); });
}

int dist_c10d_get_world_size(const char* group, int* size) {
  return status_of([&] { *required(size, "size") = named(group).size(); });
}

int dist_c10d_barrier(const char* group) {
  return status_of([&] { barrier({.group = named(group)}); });
}

int dist_c10d_abort(const char* group) {
  return status_of([&] { named(group).abort(); });
}

int dist_c10d_load_sharded(const char* folder, dist_c10d_sharded** model) {
  return status_of([&] {
    required(model, "model");
    *model = new dist_c10d_sharded{load_sharded(required(folder, "folder"))};
  });
}

int dist_c10d_run_sharded(dist_c10d_sharded* model, const char* method, void* const* inputs,
                          size_t input_count, void** outputs, size_t* output_count) {
  return status_of([&] {
    const size_t room = *required(output_count, "output_count");
    if (room != 0) required(outputs, "outputs");
    std::vector<c10::IValue> arguments(input_count);
    for (size_t i = 0; i < input_count; ++i)
      arguments[i] = *static_cast<at::Tensor*>(required(required(inputs, "inputs")[i], "an input"));
    Tensors results;
    collect_tensors(
        required(model, "model")->run_method(method ? method : "forward", std::move(arguments)),
        results);
    *output_count = results.size();
    if (results.size() > room)
      throw InvalidArgument("the result has ", results.size(), " tensors, and there is room for ",
                            room);
    for (size_t i = 0; i < results.size(); ++i) outputs[i] = new at::Tensor(results[i]);
  });
}

int dist_c10d_reset_sharded(dist_c10d_sharded* model) {
  return status_of([&] { required(model, "model")->reset(); });
}

void dist_c10d_free_sharded(dist_c10d_sharded* model) { delete model; }

int dist_c10d_last_error_kind() { return last_kind; }
const char* dist_c10d_last_error_text() { return last_text.c_str(); }
