// One rank of `package_bench FILE`, where FILE is from package_chain.py. Times its calls beside the
// same calls from C++, batch by batch, and prints the medians in µs.
#include <ATen/ops/full.h>
#include <dist_c10d/collectives.h>
#include <dist_c10d/functional.h>
#include <dist_c10d/package.h>
#include <dist_c10d/setup.h>

#include <algorithm>
#include <iostream>

namespace {

namespace dist = dist_c10d;

constexpr int kBatches = 201;

double microseconds(const std::function<at::Tensor()>& batch) {
  dist::barrier();
  const auto start = std::chrono::steady_clock::now();
  const at::Tensor result = batch();
  const std::chrono::duration<double, std::micro> elapsed =
      std::chrono::steady_clock::now() - start;
  TORCH_CHECK(result.eq(dist::get_world_size() - 1).all().item<bool>(), "the result was wrong");
  return elapsed.count();
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2, "usage: package_bench FILE");
  const dist::ProcessGroup world = dist::init_process_group();
  const dist::Package package = dist::load_package(argv[1]);
  const int calls = std::stoi(package.metadata().at("calls"));
  const at::Tensor input = at::full({2}, world.rank(), at::kFloat);

  std::vector<double> packaged;
  std::vector<double> direct;
  for (int batch = 0; batch < kBatches; ++batch) {
    packaged.push_back(microseconds([&] { return package.run({input})[0]; }));
    direct.push_back(microseconds([&] {
      at::Tensor x = input;
      for (int i = 0; i < calls; ++i)
        x = dist::functional::all_reduce(x, dist::ReduceOp::Max, world);
      return x;
    }));
  }
  if (world.rank() == 0) {
    std::cout << R"({"package": )" << median(packaged) / calls << R"(, "C++": )"
              << median(direct) / calls << "}\n";
  }
  dist::destroy_process_group();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
