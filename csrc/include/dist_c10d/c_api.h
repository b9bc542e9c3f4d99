/* Groups for a program that loads its model through another binding of libtorch.
 *
 * Each call returns 0, or the kind of its error. A group is given by name, and NULL is the default
 * one. Include <mpi.h> first to get the calls that take a communicator. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "dist_c10d/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming, performance-enum-size): C's ways. */
enum {
  DIST_C10D_OK,
  DIST_C10D_INVALID_ARGUMENT,
  DIST_C10D_GROUP_NOT_FOUND,
  DIST_C10D_WRONG_SHARD,
  DIST_C10D_UNAVAILABLE,
  DIST_C10D_MISMATCH,
  DIST_C10D_PEER_LOST,
  DIST_C10D_TIMEOUT,
  DIST_C10D_ABORTED,
  DIST_C10D_STORE_ERROR,
  /* Any other, such as a lack of memory. */
  DIST_C10D_OTHER_ERROR = 100
};
/* NOLINTEND(readability-identifier-naming, performance-enum-size) */

/* Creates the default group from the launcher's variables. A NULL backend is "auto", and a timeout
 * of 0 is ten minutes. */
DIST_C10D_API int dist_c10d_init(const char* backend, int64_t timeout_ms);

/* Fills `all` with the `bytes` bytes at `own` of each process, in rank order, and returns 0. */
typedef int (*dist_c10d_all_gather)(const void* own, void* all, size_t bytes, void* context);

/* Creates it with the program's own means of talking, which is used only until this returns. */
DIST_C10D_API int dist_c10d_init_from_all_gather(int rank, int size,
                                                 dist_c10d_all_gather all_gather, void* context,
                                                 const char* backend, int64_t timeout_ms);

/* Creates a group of `count` global ranks. Only members need to call it. */
DIST_C10D_API int dist_c10d_new_group(const char* name, const int* ranks, int count);
/* Here NULL means every group. */
DIST_C10D_API int dist_c10d_destroy(const char* group);

DIST_C10D_API int dist_c10d_get_rank(const char* group, int* rank);
DIST_C10D_API int dist_c10d_get_world_size(const char* group, int* size);
DIST_C10D_API int dist_c10d_barrier(const char* group);
/* Fails the group on every member. Any thread may call it. */
DIST_C10D_API int dist_c10d_abort(const char* group);

/* A set of shards as one model; see sharded.h. A tensor is an `at::Tensor*`, which is what torch's
 * C shim calls an `AtenTensorHandle`. */
typedef struct dist_c10d_sharded dist_c10d_sharded; /* NOLINT(readability-identifier-naming) */

DIST_C10D_API int dist_c10d_load_sharded(const char* folder, dist_c10d_sharded** model);
/* A NULL method is "forward". `output_count` gives the room in `outputs`, and gets the number of
 * tensors in the result. The caller deletes those, as with `aoti_torch_delete_tensor_object`. */
DIST_C10D_API int dist_c10d_run_sharded(dist_c10d_sharded* model, const char* method,
                                        void* const* inputs, size_t input_count, void** outputs,
                                        size_t* output_count);
DIST_C10D_API int dist_c10d_reset_sharded(dist_c10d_sharded* model);
DIST_C10D_API void dist_c10d_free_sharded(dist_c10d_sharded* model);

/* Of this thread's last call that failed. The text lasts until the next one that does. */
DIST_C10D_API int dist_c10d_last_error_kind(void);
DIST_C10D_API const char* dist_c10d_last_error_text(void);

#ifdef MPI_VERSION

static inline int dist_c10d_mpi_all_gather(const void* own, void* all, size_t bytes, void* comm) {
  return MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm*)comm);
}

static inline int dist_c10d_init_from_mpi(MPI_Comm comm, const char* backend, int64_t timeout_ms) {
  int rank = -1;
  int size = -1;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  return dist_c10d_init_from_all_gather(rank, size, dist_c10d_mpi_all_gather, &comm, backend,
                                        timeout_ms);
}

static inline int dist_c10d_init_from_fortran_mpi(MPI_Fint comm, const char* backend,
                                                  int64_t timeout_ms) {
  return dist_c10d_init_from_mpi(MPI_Comm_f2c(comm), backend, timeout_ms);
}

#endif

#ifdef __cplusplus
}
#endif
