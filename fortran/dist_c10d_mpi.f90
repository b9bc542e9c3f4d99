! Start-up from an MPI communicator. Compile it with the program's MPI.
module dist_c10d_mpi
  use, intrinsic :: iso_c_binding
  use dist_c10d, only: dist_c10d_init_from_all_gather
  use mpi
  implicit none
  private
  public :: dist_c10d_init_from_mpi

contains

  ! Creates the default group from the processes of `comm`. With mpi_f08, pass `comm%MPI_VAL`.
  integer function dist_c10d_init_from_mpi(comm, backend, timeout_ms) result(status)
    integer, target, intent(in) :: comm
    character(*), optional, intent(in) :: backend
    integer, optional, intent(in) :: timeout_ms
    integer :: rank, size
    call MPI_Comm_rank(comm, rank, status)
    call MPI_Comm_size(comm, size, status)
    status = dist_c10d_init_from_all_gather(rank, size, c_funloc(all_gather), c_loc(comm), &
                                            backend, timeout_ms)
  end function

  integer(c_int) function all_gather(own, all, bytes, comm) result(status) &
      bind(c, name="dist_c10d_fortran_all_gather")
    integer(c_int8_t), intent(in) :: own(*)
    integer(c_int8_t), intent(out) :: all(*)
    integer(c_size_t), value :: bytes
    integer(c_int), intent(in) :: comm
    call MPI_Allgather(own, int(bytes), MPI_BYTE, all, int(bytes), MPI_BYTE, comm, status)
  end function

end module
