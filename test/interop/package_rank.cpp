// One rank, linked to the core alone, that runs an AOTInductor package on the group "tp":
//
//   package_rank ours|torch FILE [shrink|rename]
//
// It prints the outputs, a line each. With "shrink", rank 0 then carries on alone. An error is
// printed after its C++ type.
#include <ATen/ops/arange.h>
#include <dist_c10d/package.h>
#include <dist_c10d/setup.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

namespace {

namespace dist = dist_c10d;
using Model = std::function<dist::Tensors(const dist::Tensors&)>;

Model load(const std::string& loader, const std::string& path, const std::string& group) {
  if (loader == "ours")
    return std::bind_front(&dist::Package::run, dist::load_package(path, {{{"tp", group}}}));
  const auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
  return [package](const dist::Tensors& inputs) { return package->run(inputs); };
}

void run(std::vector<std::string> arguments) {
  arguments.resize(3);
  const auto world = dist::init_process_group();
  const auto group =
      dist::new_group(world.ranks(), {.name = arguments[2] == "rename" ? "other" : "tp"});
  const Model model = load(arguments[0], arguments[1], group.name());
  const at::Tensor x = at::arange(4, at::kFloat).add(10 * world.rank());
  for (const at::Tensor& output : model({x})) {
    for (const at::Tensor& value : output.flatten().unbind())
      std::cout << value.item<double>() << ' ';
    std::cout << '\n';
  }
  if (arguments[2] == "shrink" && world.rank() == 0) {
    group.shrink({1});
    model({x});
  }
  dist::destroy_process_group();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << c10::demangle(typeid(error).name()) << ": " << error.what() << '\n';
    return 1;
  }
}
