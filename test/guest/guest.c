/* Sets groups up through the C interface, and prints what it is told. With WITH_MPI, the odd and
 * the even ranks are jobs of their own. */
#ifdef WITH_MPI
#include <mpi.h>
#endif

#include <dist_c10d/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void expect(int status, int expected) {
  if (status == expected && (status == DIST_C10D_OK || status == dist_c10d_last_error_kind()))
    return;
  fprintf(stderr, "%d, not %d: %s\n", status, expected, dist_c10d_last_error_text());
  exit(1);
}

static void use_groups(void) {
  const int both[] = {0, 1};
  int rank = -1;
  int size = -1;
  expect(dist_c10d_new_group("tp", both, 2), DIST_C10D_OK);
  expect(dist_c10d_get_rank("tp", &rank), DIST_C10D_OK);
  expect(dist_c10d_get_world_size(NULL, &size), DIST_C10D_OK);
  expect(dist_c10d_get_rank(NULL, NULL), DIST_C10D_INVALID_ARGUMENT);
  expect(dist_c10d_barrier("absent"), DIST_C10D_GROUP_NOT_FOUND);
  expect(dist_c10d_barrier(NULL), DIST_C10D_OK);
  if (rank == 1) expect(dist_c10d_abort("tp"), DIST_C10D_OK);
  expect(dist_c10d_barrier("tp"), DIST_C10D_ABORTED);
  printf("%d of %d: %s\n", rank, size, dist_c10d_last_error_text());
  expect(dist_c10d_destroy(NULL), DIST_C10D_OK);
  expect(dist_c10d_barrier(NULL), DIST_C10D_GROUP_NOT_FOUND);
}

int main(void) {
#ifdef WITH_MPI
  int rank = -1;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  expect(dist_c10d_init_from_fortran_mpi(MPI_Comm_c2f(half), NULL, 0), DIST_C10D_OK);
  MPI_Finalize(); /* The groups need it no more. */
#else
  expect(dist_c10d_init("semaphore", 0), DIST_C10D_INVALID_ARGUMENT);
  expect(dist_c10d_init(NULL, 0), DIST_C10D_OK);
#endif
  use_groups();
  return 0;
}
