add_library(text_server OBJECT server.cpp)
target_link_libraries(text_server PUBLIC dist_c10d_core)

add_executable(gpt2_server gpt2/server.cpp)
target_link_libraries(gpt2_server PRIVATE text_server dist_c10d)

add_executable(llama_server llama/server.cpp)
target_link_libraries(llama_server PRIVATE text_server)

add_tensor_program(data_parallel_train data_parallel/train.cpp dist_c10d)

foreach(flavor IN LISTS MPI_FLAVORS)
  add_tensor_program(simulate_${flavor} potential/simulate.cpp dist_c10d mpi::${flavor})
endforeach()
