add_executable(gpt2_server gpt2/server.cpp)
target_link_libraries(gpt2_server PRIVATE dist_c10d)

add_executable(data_parallel_train data_parallel/train.cpp)
target_link_libraries(data_parallel_train PRIVATE dist_c10d)
