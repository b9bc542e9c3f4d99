// `torch.futures.Future` is declared among TorchScript's headers, which are slow to compile.
#include <torch/csrc/jit/python/pybind_utils.h>

#include "convert.h"

namespace dist_c10d::python {

py::object Convert<c10::intrusive_ptr<c10::ivalue::Future>>::to(
    c10::intrusive_ptr<c10::ivalue::Future> future) {
  return torch::jit::toPyObject(std::move(future));
}

}  // namespace dist_c10d::python
