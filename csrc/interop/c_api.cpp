#include "dist_c10d/c_api.h"

#include "dist_c10d/all_gather_start.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/setup.h"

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

int dist_c10d_last_error_kind() { return last_kind; }
const char* dist_c10d_last_error_text() { return last_text.c_str(); }
