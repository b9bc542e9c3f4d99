# It links libtorch.so, which packages need, though it names nothing in that.
find_library(DIST_C10D_WHOLE_TORCH torch REQUIRED NO_DEFAULT_PATH HINTS ${DIST_C10D_TORCH_LIBRARY_DIR})
add_tensor_program(plain_host plain_host.cpp dist_c10d::torch -Wl,--no-as-needed ${DIST_C10D_WHOLE_TORCH})
add_tensor_program(c_leader c_leader.cpp dist_c10d_core)
