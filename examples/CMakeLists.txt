add_tensor_program(text_server server.cpp dist_c10d_core)
add_tensor_program(data_parallel_train data_parallel/train.cpp dist_c10d)

foreach(flavor IN LISTS MPI_FLAVORS)
  add_tensor_program(simulate_${flavor} potential/simulate.cpp dist_c10d mpi::${flavor})
endforeach()
