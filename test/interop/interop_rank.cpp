// One rank of a job, with no Python in it. The tests compare what it prints.
//
//   interop_rank talk            exchanges tensors with a Python rank
//   interop_rank script FILE     runs a TorchScript module on the group "tp"
#include <ATen/ops/arange.h>
#include <dist_c10d/dist_c10d.h>

#include <iostream>

namespace {

namespace dist = dist_c10d;

/// Rank 0 has 0, 1, 2, 3; rank 1 has 10, 11, 12, 13.
at::Tensor input() { return at::arange(4, at::kFloat).add(10 * dist::get_rank()); }

void report(const at::Tensor& tensor) {
  const at::Tensor values = tensor.flatten();
  for (int64_t i = 0; i < values.numel(); ++i) std::cout << values[i].item<double>() << ' ';
  std::cout << '\n';
}

void talk() {
  const int peer = 1 - dist::get_rank();
  const at::Tensor x = input();
  dist::all_reduce(x, dist::ReduceOp::Sum, {.group = "tp"});
  report(x);
  report(dist::share(std::nullopt, peer));
  report(dist::functional::all_gather(input(), 0, "tp"));
  dist::send_recv(input(), peer, x, peer);
  report(x);
  try {
    dist::all_reduce(x, dist::ReduceOp::Max, {.group = "tp"});
  } catch (const dist::Mismatch&) {
    dist::ProcessGroup("tp").rebuild();
    report(dist::functional::all_reduce(input(), dist::ReduceOp::Max, "tp"));
  }
}

void run(const std::vector<std::string>& arguments) {
  dist::init_process_group();
  dist::new_group({0, 1}, {.name = "tp"});
  if (arguments.at(0) == "talk") {
    talk();
  } else {
    report(dist::load(arguments.at(1)).forward({input()}).toTensor());
  }
  dist::destroy_process_group();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
