// A host that knows nothing of dist_c10d, and does not link it:
//
//   plain_host (MODEL INPUTS OUTPUT)...
//
// A MODEL is a .pt or a .pt2. The others are what torch.save and torch.load take. "%" in a name
// stands for the variable RANK.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

namespace {

std::string for_this_rank(std::string name) {
  const size_t mark = name.find('%');
  return mark == name.npos ? name : name.replace(mark, 1, std::getenv("RANK"));
}

c10::IValue run(const std::string& model, const std::vector<c10::IValue>& inputs) {
  if (model.ends_with(".pt")) return torch::jit::load(model).forward(inputs);
  const auto tensors = c10::fmap(inputs, [](const c10::IValue& x) { return x.toTensor(); });
  return torch::inductor::AOTIModelPackageLoader(model).run(tensors);
}

}  // namespace

int main(int argc, char** argv) try {
  for (int i = 1; i + 2 < argc; i += 3) {
    std::ifstream file(for_this_rank(argv[i + 1]));
    const c10::IValue inputs = torch::jit::pickle_load({std::istreambuf_iterator(file), {}});
    const std::vector<char> output =
        torch::jit::pickle_save(run(for_this_rank(argv[i]), inputs.toTupleRef().elements().vec()));
    std::ofstream(for_this_rank(argv[i + 2])).write(output.data(), std::ssize(output));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
