// One rank, with no Python, on the GPU of its local rank. It prints a tensor a line.
//   cuda_rank serve FILE   answers three requests of rank 0's with the shard in FILE
//   cuda_rank abandon      leaves main while a call that nobody joins is on the GPU
#include <ATen/ATen.h>
#include <c10/cuda/CUDAFunctions.h>

#include <iostream>
#include <thread>

#include "dist_c10d/dist_c10d.h"

namespace {

void print_line(const at::Tensor& tensor) {
  const at::Tensor values = tensor.cpu();
  for (int64_t i = 0; i < values.numel(); ++i) std::cout << values[i].item<float>() << ' ';
  std::cout << '\n';
}

void serve(const std::string& file, c10::Device device) {
  const auto tp = dist_c10d::new_group({0, 1}, {.name = "tp"});
  auto model = dist_c10d::load(file, {.device = device});
  const c10::InferenceMode inference;
  for (int request = 0; request < 3; ++request) {
    std::optional<at::Tensor> input;
    if (tp.rank() == 0) input = at::arange(6, at::device(device).dtype(at::kFloat)) + request;
    const at::Tensor output = model.forward({dist_c10d::share(input, 0, {.group = tp})}).toTensor();
    TORCH_CHECK(output.device() == device);
    print_line(output);
  }
}

void abandon(c10::Device device) {
  const at::Tensor x = at::ones({1}, device);
  dist_c10d::all_reduce(x);
  print_line(x);
  if (dist_c10d::get_rank() == 0) {
    dist_c10d::all_reduce(x);
  } else {
    std::this_thread::sleep_for(std::chrono::minutes(5));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  // Before CUDA starts, so that CUDA's exit handlers run before the library's first one.
  dist_c10d::init_process_group();
  const c10::Device device(c10::kCUDA,
                           dist_c10d::world_info().local_rank % c10::cuda::device_count());
  c10::cuda::set_device(device.index());
  arguments.at(0) == "serve" ? serve(arguments.at(1), device) : abandon(device);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
