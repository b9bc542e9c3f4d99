// Stands in for libtorch's CUDA kernels: each op runs its CPU kernel, in stream order, on the
// device's memory. A queued op holds only addresses, so memory that is reused too early shows.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/Sleep.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "cuda/runtime.h"

namespace cuda_double {
namespace {

using at::Tensor;
using Stack = torch::jit::Stack;
using Convert = c10::function_ref<Tensor(const Tensor&)>;

/// The value with its tensors converted, and with the CPU for any device or generator.
c10::IValue converted(const c10::IValue& value, Convert convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(converted(item, convert));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> tensors;
  for (const c10::IValue& value : values) {
    converted(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

/// A CPU tensor that is laid out like `tensor`, over `memory`.
Tensor laid_out_like(const Tensor& tensor, const Tensor& memory) {
  Tensor result = memory.as_strided(tensor.sizes(), tensor.strides());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

int64_t extent_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
}

/// A kernel takes a CPU tensor's value at its launch.
Tensor snapshot(const Tensor& tensor) {
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

Tensor alias_on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return snapshot(tensor);
  return laid_out_like(tensor, at::from_blob(host_address(tensor.const_data_ptr()),
                                             {extent_of(tensor)}, tensor.scalar_type()));
}

Tensor zeros_on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return snapshot(tensor);
  const Tensor memory = at::empty({extent_of(tensor)}, tensor.scalar_type());
  std::fill_n(static_cast<char*>(memory.data_ptr()), memory.nbytes(), 0);
  return laid_out_like(tensor, memory);
}

/// One call of an op on CUDA tensors.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), arguments_(std::move(arguments)) {
    for (const Tensor& tensor : tensors_in(arguments_)) {
      if (tensor.is_cuda() && !device_.has_index()) device_ = tensor.device();
    }
    for (const c10::IValue& argument : arguments_) {
      if (!argument.isTensor() || !argument.toTensor().defined()) continue;
      const Tensor& tensor = argument.toTensor();
      TORCH_CHECK(tensor.device() == device_ || (tensor.is_cpu() && tensor.dim() == 0),
                  op.schema().name(), " expected all tensors to be on ", device_,
                  ", but one is on ", tensor.device());
    }
  }

  Stack run() const {
    const c10::cuda::CUDAGuard on_device(device_);
    ++(op_.schema().name() == "aten::copy_" ? cuda_double_counts.copies
                                            : cuda_double_counts.kernels);
    load_kernel(kernel_name());
    if (needs_values()) return run_now();
    // A rehearsal on zeros gives the results' shapes, and finds bad arguments.
    Stack rehearsed = with(zeros_on_host);
    Stack results;
    try {
      results = call(op_, rehearsed);
    } catch (const c10::Error&) {
      return run_now();  // Perhaps the zeros were at fault.
    }
    for_each_written(rehearsed, [](const Tensor& real, const Tensor& model) {
      if (real.sizes() != model.sizes()) real.resize_(model.sizes());
    });
    std::vector<Tensor> outputs;
    results = returned(results, [&](const Tensor& model) {
      Tensor output =
          at::empty_strided(model.sizes(), model.strides(), model.options().device(device_));
      outputs.push_back(alias_on_host(output));
      return output;
    });
    enqueue(with(alias_on_host), std::move(outputs));
    return results;
  }

 private:
  static Stack call(const c10::OperatorHandle& op, Stack stack) {
    op.callBoxed(stack);
    return stack;
  }

  std::string kernel_name() const {
    const std::vector<Tensor> tensors = tensors_in(arguments_);
    return c10::str(op_.operator_name(), tensors.empty() ? "" : tensors[0].dtype().name());
  }

  bool needs_values() const {
    const auto is_sparse = [](const Tensor& tensor) { return tensor.is_sparse(); };
    return op_.hasTag(at::Tag::dynamic_output_shape) ||
           op_.hasTag(at::Tag::data_dependent_output) ||
           op_.hasTag(at::Tag::nondeterministic_seeded) ||
           op_.schema().name().starts_with("aten::_to_sparse") ||
           op_.schema().name() == "aten::_unique" ||
           std::ranges::any_of(tensors_in(arguments_), is_sparse);
  }

  /// Waits for the stream, as a real op does whose result's shape depends on values.
  Stack run_now() const {
    const Stack on_host = with([](const Tensor& tensor) { return tensor.cpu(); });
    const Stack results = call(op_, on_host);
    for_each_written(on_host, [](const Tensor& real, const Tensor& result) {
      if (!real.is_sparse()) real.resize_(result.sizes());
      real.copy_(result);
    });
    return returned(results, [&](const Tensor& result) { return result.to(device_); });
  }

  void enqueue(Stack aliases, std::vector<Tensor> outputs) const {
    const auto kernel = [op = op_, aliases = std::move(aliases), outputs = std::move(outputs)] {
      const c10::InferenceMode writes_any_tensor;
      const std::vector<Tensor> results = tensors_in(call(op, aliases));
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(results[i]);
    };
    C10_CUDA_CHECK(api([&] { launch(c10::cuda::getCurrentCUDAStream(), kernel); }));
  }

  Stack with(Convert convert) const {
    Stack stack;
    for (const c10::IValue& argument : arguments_) stack.push_back(converted(argument, convert));
    return stack;
  }

  void for_each_written(const Stack& twins,
                        c10::function_ref<void(const Tensor&, const Tensor&)> visit) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!op_.schema().arguments()[i].alias_info()) continue;
      const auto reals = tensors_in(arguments_[i]);
      const auto others = tensors_in(twins[i]);
      for (size_t j = 0; j < reals.size(); ++j) visit(reals[j], others[j]);
    }
  }

  /// What the op returns: the arguments that it wrote, or new tensors like the CPU's results.
  Stack returned(Stack results, Convert to_device) const {
    const auto& parameters = op_.schema().arguments();
    for (size_t i = 0; i < results.size(); ++i) {
      const c10::AliasInfo* alias = op_.schema().returns()[i].alias_info();
      const auto is_written = [&](const c10::Argument& parameter) {
        return alias && parameter.alias_info() && *parameter.alias_info() == *alias;
      };
      const auto written = std::ranges::find_if(parameters, is_written);
      results[i] = written == parameters.end() ? converted(results[i], to_device)
                                               : arguments_[written - parameters.begin()];
    }
    return results;
  }

  const c10::OperatorHandle& op_;
  const Stack arguments_;
  c10::Device device_ = c10::kCUDA;
};

void stand_in(const c10::OperatorHandle& op, Stack* stack) {
  // The host's twins are plain tensors, which autograd, autocast and Python's modes must not see.
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const Stack results = Launch(op, torch::jit::pop(*stack, op.schema().arguments().size())).run();
  stack->insert(stack->end(), results.begin(), results.end());
}

/// Copies that libtorch makes with `cudaMemcpyAsync` stay its own.
void copy(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  Tensor to = arguments[0].toTensor();
  const Tensor from = arguments[1].toTensor();
  const bool is_plain = to.is_contiguous() && from.is_contiguous() && to.sizes() == from.sizes() &&
                        to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
                        to.is_neg() == from.is_neg();
  if (!is_plain && to.device() == from.device()) return stand_in(op, stack);
  if (to.is_conj() != from.is_conj() || to.is_neg() != from.is_neg()) {
    // libtorch would launch a kernel of its own for this.
    to.copy_(from.resolve_conj().resolve_neg().to(to.device()));
  } else {
    at::native::copy_(to, from, arguments[2].toBool());
  }
  torch::jit::drop(*stack, 2);
}

bool launches_kernels(const c10::OperatorHandle& op) {
  static const std::set<std::string> kOnlyManageMemory = {"aten::_efficientzerotensor",
                                                          "aten::_local_scalar_dense",
                                                          "aten::empty",
                                                          "aten::empty_strided",
                                                          "aten::is_set_to",
                                                          "aten::record_stream",
                                                          "aten::resize_",
                                                          "aten::set_"};
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  return op.hasSchema() && op.schema().name().starts_with("aten::") &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         !kOnlyManageMemory.contains(op.schema().name()) &&
         std::ranges::none_of(op.schema().returns(), is_view);
}

/// libtorch warns of kernels that replace its own.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!launches_kernels(*dispatcher.findOp(name))) continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<stand_in>());
  }
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  for (const char* name : {"_coalesce", "add.out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<stand_in>());
  }
}

}  // namespace
}  // namespace cuda_double

/// `torch.cuda._sleep`, at 2 GHz.
void at::cuda::sleep(int64_t cycles) {
  cuda_double::launch(c10::cuda::getCurrentCUDAStream(), [cycles] {
    std::this_thread::sleep_for(std::chrono::nanoseconds(cycles / 2));
  });
}
