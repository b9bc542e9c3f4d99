// Registers everything when the library is loaded.
#include <variant>

#include "bindings/bindings.h"
#include "torchbind/binder.h"

namespace dist_c10d::torchbind {
namespace {

void bind_frontend(const ClassBinder& frontend) {
  frontend.initializer("__init__() -> NoneType", [] { return std::monostate(); });
  bindings::bind_setup(
      [&](const std::string& schema, auto fn) { frontend.function(schema, box(fn)); });

  // The ops are what the Python package's functions compile to.
  const auto as_op_and_method = [&](bool is_traced) {
    return [&frontend, is_traced](const std::string& schema, auto fn) {
      const Boxed boxed = box(fn);
      define_op(schema, boxed, is_traced);
      frontend.function(schema, boxed);
    };
  };
  bindings::bind_questions(as_op_and_method(/*is_traced=*/false));
  bindings::bind_calls(as_op_and_method(/*is_traced=*/true));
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
  bindings::bind_work(work);
  bindings::bind_stores(stores);
  bindings::bind_process_group(group);
  bindings::bind_process_group_nccl(nccl, nccl_options);
  bind_frontend(frontend);
  bindings::bind_functional(
      [](const std::string& schema, auto fn) { define_op(schema, box(fn), /*is_traced=*/true); });
  return true;
}

[[maybe_unused]] const bool kRegistered = register_everything();

}  // namespace
}  // namespace dist_c10d::torchbind
