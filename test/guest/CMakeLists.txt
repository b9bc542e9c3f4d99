foreach(flavor IN LISTS MPI_FLAVORS)
  add_tensor_program(mpi_guest_${flavor} mpi_guest.cpp dist_c10d_core mpi::${flavor})
endforeach()

# The tests build it as a user would. This only gives the linter a command.
enable_language(C)
add_library(guest_for_lint OBJECT EXCLUDE_FROM_ALL guest.c)
target_include_directories(guest_for_lint PRIVATE ${PROJECT_SOURCE_DIR}/csrc/include)
