add_library(text_server OBJECT server.cpp)
target_link_libraries(text_server PUBLIC dist_c10d_core)

add_executable(gpt2_server gpt2/server.cpp)
target_link_libraries(gpt2_server PRIVATE text_server dist_c10d)

add_executable(llama_server llama/server.cpp)
target_link_libraries(llama_server PRIVATE text_server)

add_executable(data_parallel_train data_parallel/train.cpp)
target_link_libraries(data_parallel_train PRIVATE dist_c10d)
