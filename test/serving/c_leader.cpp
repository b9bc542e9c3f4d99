// Calls a shard set through the C interface: c_leader FOLDER. It prints each sum, or error.
#include <ATen/ATen.h>
#include <dist_c10d/c_api.h>

#include <array>
#include <iostream>

int main(int /*argc*/, char** argv) {
  dist_c10d_sharded* model = nullptr;
  if (dist_c10d_load_sharded(argv[1], &model) != DIST_C10D_OK) {
    std::cout << dist_c10d_last_error_text() << '\n';
    return 1;
  }
  const auto run = [&](const char* method, size_t room) {
    at::Tensor x = at::ones({2});
    const std::array<void*, 1> inputs{&x};
    std::array<void*, 1> outputs{};
    if (dist_c10d_run_sharded(model, method, inputs.data(), 1, outputs.data(), &room) != 0) {
      std::cout << dist_c10d_last_error_text() << '\n';
      return;
    }
    const std::unique_ptr<at::Tensor> result(static_cast<at::Tensor*>(outputs[0]));
    std::cout << result->sum().item<float>() << '\n';
  };
  run(nullptr, 1);
  run(nullptr, 1);
  dist_c10d_reset_sharded(model);
  run("forward", 1);
  run("absent", 1);
  run(nullptr, 0);
  dist_c10d_free_sharded(model);
}
