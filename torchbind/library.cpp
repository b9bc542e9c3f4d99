// Registers everything when the library is loaded.
#include <variant>

#include "bindings/bindings.h"
#include "torchbind/binder.h"
#include "torchbind/tracing.h"

namespace dist_c10d::torchbind {
namespace {

void bind_frontend(const ClassBinder& frontend) {
  frontend.initializer("__init__() -> NoneType", [] { return std::monostate(); });
  bindings::bind_setup(
      [&](const std::string& schema, auto fn) { frontend.function(schema, box(fn)); });

  // The ops are what the Python package's functions compile to.
  const auto as_op_and_method = [&](const std::string& schema, const Boxed& boxed, bool is_traced) {
    define_op(schema, boxed, is_traced);
    frontend.function(schema, boxed);
  };
  bindings::bind_questions([&](const std::string& schema, auto fn) {
    const bool gives_ranks = schema.find("-> int") != std::string::npos;
    as_op_and_method(schema, box(fn), /*is_traced=*/gives_ranks);
  });
  bindings::bind_calls([&](const std::string& schema, auto fn) {
    as_op_and_method(schema, box(fn), /*is_traced=*/true);
  });
}

bool register_everything() {
  const auto work = ClassBinder::declare<Work>("Work");
  const auto group = ClassBinder::declare<ProcessGroup>("ProcessGroup");
  const auto nccl = ClassBinder::declare<bindings::NcclGroup>("ProcessGroupNCCL");
  const auto nccl_options = ClassBinder::declare<bindings::NcclOptions>("ProcessGroupNCCLOptions");
  const auto frontend = ClassBinder::declare<std::monostate>("frontend");
  const bindings::StoreClasses<ClassBinder> stores = {
      ClassBinder::declare<Store>("Store"), ClassBinder::declare<FileStore>("FileStore"),
      ClassBinder::declare<HashStore>("HashStore"),
      ClassBinder::declare<PrefixStore>("PrefixStore"), ClassBinder::declare<TCPStore>("TCPStore")};
  // A wait writes the call's tensors. The optimiser knows that only of an object that may hold one.
  c10::getCustomClassType<c10::intrusive_ptr<Bound<Work>>>()->unsafeChangeAttributeType(
      "capsule", c10::UnionType::create({c10::CapsuleType::get(), c10::TensorType::get()}));
  bindings::bind_work(work);
  bindings::bind_stores(stores);
  bindings::bind_process_group(group);
  bindings::bind_process_group_nccl(nccl, nccl_options);
  bind_frontend(frontend);
  bindings::bind_functional(
      [](const std::string& schema, auto fn) { define_op(schema, box(fn), /*is_traced=*/true); });
  define_op("check_traced_answer(str question, int[] traced, int[] actual) -> NoneType",
            box(&check_traced_answer), /*is_traced=*/false);
  return true;
}

[[maybe_unused]] const bool kRegistered = register_everything();

}  // namespace
}  // namespace dist_c10d::torchbind
