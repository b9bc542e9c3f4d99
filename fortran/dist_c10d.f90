! dist_c10d/c_api.h, for Fortran. Each function returns 0, or the kind of its error. A group is
! given by name, and is the default one if it is left out. Trailing blanks are ignored.
module dist_c10d
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: dist_c10d_init, dist_c10d_init_from_all_gather, dist_c10d_new_group, &
            dist_c10d_destroy, dist_c10d_get_rank, dist_c10d_get_world_size, dist_c10d_barrier, &
            dist_c10d_abort, dist_c10d_last_error_kind, dist_c10d_last_error_text

  integer(c_int), parameter, public :: &
    DIST_C10D_OK = 0, DIST_C10D_INVALID_ARGUMENT = 1, DIST_C10D_GROUP_NOT_FOUND = 2, &
    DIST_C10D_WRONG_SHARD = 3, DIST_C10D_UNAVAILABLE = 4, DIST_C10D_MISMATCH = 5, &
    DIST_C10D_PEER_LOST = 6, DIST_C10D_TIMEOUT = 7, DIST_C10D_ABORTED = 8, &
    DIST_C10D_STORE_ERROR = 9, DIST_C10D_OTHER_ERROR = 100

  abstract interface
    integer(c_int) function on_group(group) bind(c)
      import
      character(kind=c_char), optional, intent(in) :: group(*)
    end function

    integer(c_int) function question(group, answer) bind(c)
      import
      character(kind=c_char), intent(in) :: group(*)
      integer(c_int), intent(out) :: answer
    end function
  end interface

  procedure(on_group), bind(c, name="dist_c10d_destroy") :: c_destroy
  procedure(on_group), bind(c, name="dist_c10d_barrier") :: c_barrier
  procedure(on_group), bind(c, name="dist_c10d_abort") :: c_abort
  procedure(question), bind(c, name="dist_c10d_get_rank") :: c_get_rank
  procedure(question), bind(c, name="dist_c10d_get_world_size") :: c_get_world_size

  interface
    integer(c_int) function c_init(backend, timeout_ms) bind(c, name="dist_c10d_init")
      import
      character(kind=c_char), intent(in) :: backend(*)
      integer(c_int64_t), value :: timeout_ms
    end function

    integer(c_int) function c_init_from_all_gather(rank, size, all_gather, context, backend, &
        timeout_ms) bind(c, name="dist_c10d_init_from_all_gather")
      import
      integer(c_int), value :: rank, size
      type(c_funptr), value :: all_gather
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: backend(*)
      integer(c_int64_t), value :: timeout_ms
    end function

    integer(c_int) function c_new_group(name, ranks, count) bind(c, name="dist_c10d_new_group")
      import
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int), intent(in) :: ranks(*)
      integer(c_int), value :: count
    end function

    integer(c_int) function dist_c10d_last_error_kind() bind(c)
      import
    end function

    type(c_ptr) function c_last_error_text() bind(c, name="dist_c10d_last_error_text")
      import
    end function

    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  function c_text(text, default)
    character(*), optional, intent(in) :: text
    character(*), intent(in) :: default
    character(:), allocatable :: c_text
    c_text = default//c_null_char
    if (present(text)) c_text = trim(text)//c_null_char
  end function

  integer(c_int64_t) function c_timeout(timeout_ms)
    integer, optional, intent(in) :: timeout_ms
    c_timeout = 0
    if (present(timeout_ms)) c_timeout = timeout_ms
  end function

  integer function dist_c10d_init(backend, timeout_ms) result(status)
    character(*), optional, intent(in) :: backend
    integer, optional, intent(in) :: timeout_ms
    status = c_init(c_text(backend, "auto"), c_timeout(timeout_ms))
  end function

  integer function dist_c10d_init_from_all_gather(rank, size, all_gather, context, backend, &
      timeout_ms) result(status)
    integer, intent(in) :: rank, size
    type(c_funptr), intent(in) :: all_gather
    type(c_ptr), intent(in) :: context
    character(*), optional, intent(in) :: backend
    integer, optional, intent(in) :: timeout_ms
    status = c_init_from_all_gather(rank, size, all_gather, context, c_text(backend, "auto"), &
                                    c_timeout(timeout_ms))
  end function

  integer function dist_c10d_new_group(name, ranks) result(status)
    character(*), intent(in) :: name
    integer, intent(in) :: ranks(:)
    status = c_new_group(c_text(name, ""), ranks, size(ranks))
  end function

  ! With no group, destroys every one.
  integer function dist_c10d_destroy(group) result(status)
    character(*), optional, intent(in) :: group
    if (present(group)) then
      status = c_destroy(c_text(group, ""))
    else
      status = c_destroy()
    end if
  end function

  integer function dist_c10d_get_rank(rank, group) result(status)
    integer, intent(out) :: rank
    character(*), optional, intent(in) :: group
    status = c_get_rank(c_text(group, "world"), rank)
  end function

  integer function dist_c10d_get_world_size(size, group) result(status)
    integer, intent(out) :: size
    character(*), optional, intent(in) :: group
    status = c_get_world_size(c_text(group, "world"), size)
  end function

  integer function dist_c10d_barrier(group) result(status)
    character(*), optional, intent(in) :: group
    status = c_barrier(c_text(group, "world"))
  end function

  integer function dist_c10d_abort(group) result(status)
    character(*), optional, intent(in) :: group
    status = c_abort(c_text(group, "world"))
  end function

  function dist_c10d_last_error_text() result(text)
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(c_last_error_text(), letters, [strlen(c_last_error_text())])
    text = transfer(letters, repeat(" ", size(letters)))
  end function

end module
