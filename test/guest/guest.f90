! As guest.c with WITH_MPI, through the Fortran modules.
program guest
  use dist_c10d
  use dist_c10d_mpi
  use mpi
  implicit none
  character(16), parameter :: tp = "tp"
  integer :: rank, size, half, status

  call MPI_Init(status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  call MPI_Comm_split(MPI_COMM_WORLD, mod(rank, 2), rank, half, status)
  call expect(dist_c10d_init("semaphore"), DIST_C10D_INVALID_ARGUMENT)
  call expect(dist_c10d_init_from_mpi(half, timeout_ms=60000), DIST_C10D_OK)
  call expect(dist_c10d_new_group(tp, [0, 1]), DIST_C10D_OK)
  call expect(dist_c10d_get_rank(rank, "tp"), DIST_C10D_OK)
  call expect(dist_c10d_get_world_size(size), DIST_C10D_OK)
  call expect(dist_c10d_barrier(), DIST_C10D_OK)
  if (rank == 1) call expect(dist_c10d_abort(tp), DIST_C10D_OK)
  call expect(dist_c10d_barrier(tp), DIST_C10D_ABORTED)
  call expect(dist_c10d_last_error_kind(), DIST_C10D_ABORTED)
  print "(i0, ' of ', i0, ': ', a)", rank, size, dist_c10d_last_error_text()
  call expect(dist_c10d_destroy(tp), DIST_C10D_OK)
  call expect(dist_c10d_barrier(tp), DIST_C10D_GROUP_NOT_FOUND)
  call expect(dist_c10d_destroy(), DIST_C10D_OK)
  call expect(dist_c10d_barrier(), DIST_C10D_GROUP_NOT_FOUND)
  call MPI_Finalize(status)

contains

  subroutine expect(status, expected)
    integer, intent(in) :: status, expected
    if (status /= expected) error stop dist_c10d_last_error_text()
  end subroutine

end program
