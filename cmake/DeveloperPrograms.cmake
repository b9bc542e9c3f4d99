# add_tensor_program(NAME SOURCE LIBRARY...): an example, test or benchmark that uses libtorch.
function(add_tensor_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${ARGN})
  share_torch_headers(${name})
endfunction()

# Defines mpi::openmpi and mpi::mpich where they are installed, and lists them in MPI_FLAVORS.
# FindMPI knows one MPI at a time, so each one's compiler is asked for its flags.
foreach(flavor openmpi mpich)
  find_program(DIST_C10D_MPICC_${flavor} mpicc.${flavor})
  if(DIST_C10D_MPICC_${flavor} AND NOT DIST_C10D_SANITIZE)
    execute_process(COMMAND ${DIST_C10D_MPICC_${flavor}} -show OUTPUT_VARIABLE command)
    string(REGEX MATCHALL " -I[^ \n]+" folders "${command}")
    list(TRANSFORM folders REPLACE " -I" "")
    string(REGEX MATCHALL " -[lL][^ \n]+" libraries "${command}")
    list(TRANSFORM libraries STRIP)
    add_library(mpi::${flavor} INTERFACE IMPORTED)
    target_include_directories(mpi::${flavor} INTERFACE ${folders})
    target_compile_definitions(mpi::${flavor} INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
    target_link_libraries(mpi::${flavor} INTERFACE ${libraries})
    list(APPEND MPI_FLAVORS ${flavor})
  endif()
endforeach()
