// Uses no symbol of dist_c10d, yet needs its classes to load the model.
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  std::cout << torch::jit::load(argv[1]).forward({}).toInt() << '\n';
}
