// One rank of `package_bench FILE`, where FILE is from package_chain.py. Times its calls beside the
// same calls from C++.
#include <ATen/ops/full.h>
#include <dist_c10d/functional.h>
#include <dist_c10d/package.h>

#include "in_turns.h"

int main(int argc, char** argv) {
  namespace dist = dist_c10d;
  TORCH_CHECK(argc == 2, "usage: package_bench FILE");
  const dist::ProcessGroup world = dist::init_process_group();
  const dist::Package package = dist::load_package(argv[1]);
  const int calls = std::stoi(package.metadata().at("calls"));
  const at::Tensor input = at::full({2}, world.rank(), at::kFloat);

  at::Tensor packaged;
  at::Tensor direct;
  const auto from_cpp = [&] {
    direct = input;
    for (int i = 0; i < calls; ++i)
      direct = dist::functional::all_reduce(direct, dist::ReduceOp::Max, world);
  };
  dist::bench::time_in_turns(
      {{"package", [&] { packaged = package.run({input})[0]; }}, {"C++", from_cpp}}, 201, calls);
  const at::Tensor expected = at::full({2}, world.size() - 1, at::kFloat);
  TORCH_CHECK(packaged.equal(expected) && direct.equal(expected), "a result was wrong");
  dist::destroy_process_group();
}
