add_custom_target(gpu_programs)
if(TARGET nccl_dependencies)
  add_executable(cuda_rank cuda_rank.cpp)
  # As any program that loads CUDA weights must, it links libtorch_cuda, of which it names nothing.
  target_link_libraries(cuda_rank PRIVATE dist_c10d -Wl,--no-as-needed nccl_dependencies)
  add_dependencies(gpu_programs cuda_rank)
endif()
