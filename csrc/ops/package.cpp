#include "dist_c10d/package.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <sys/utsname.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "base/mutex.h"
#include "base/text.h"
#include "calls/overlap.h"
#include "dist_c10d/saved_file.h"
#include "ops/expected_inputs.h"
#include "ops/graph_op.h"

namespace dist_c10d {

using torch::inductor::AOTIModelPackageLoader;
using Texts = std::map<std::string, std::string>;

struct Package::Loaded {
  Texts renames;
  Texts metadata;
  std::optional<ExpectedInputs> expected;
  std::unique_ptr<AOTIModelPackageLoader> loader;
};

namespace {

/// Compiled code needs libtorch.so, which brings libtorch's part for GPUs. It lies beside the rest.
void* load_libtorch() {
  Dl_info cpu_part{};
  dladdr(reinterpret_cast<void*>(&at::get_cpu_capability), &cpu_part);
  const auto path = std::filesystem::path(cpu_part.dli_fname).replace_filename("libtorch.so");
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) throw Unavailable("a package needs libtorch.so: ", dlerror());
  return library;
}

/// As the kernel names them, each between spaces.
std::string processor_features() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line + ' ';
  }
  return {};
}

/// `needed` has Inductor's names for sets of instructions, and the kernel's.
void check_processor(const std::string& needed) {
  static const std::map<std::string_view, std::string_view> kKernelNames = {
      {"avx512", "avx512f"},
      {"neon", "asimd"},
      {"sve128", "sve"},
      {"sve256", "sve"},
      {"invalid_vec_isa", ""}};
  const std::string offered = processor_features();
  const std::string words = lowercase(needed);
  std::set<std::string_view> lacking;
  for (const std::string_view word : split(words, ' ')) {
    const std::string_view feature = kKernelNames.contains(word) ? kKernelNames.at(word) : word;
    if (!feature.empty() && offered.find(concat(' ', feature, ' ')) == offered.npos)
      lacking.insert(word);
  }
  if (!lacking.empty() && !offered.empty())
    throw Unavailable("it was compiled for a processor with ", join(lacking),
                      ", which this one lacks");
}

/// 90 for 9.0. The core has no CUDA header, so it asks the runtime that libtorch has loaded.
int64_t compute_capability(void* libtorch, int device_index) {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  constexpr const char* kName = "cudaDeviceGetAttribute";
  void* function = dlsym(RTLD_DEFAULT, kName);
  if (function == nullptr) function = dlsym(libtorch, kName);
  const auto get_attribute = reinterpret_cast<int (*)(int*, int, int)>(function);
  if (device_index < 0)
    device_index = static_cast<uint8_t>(at::detail::getCUDAHooks().getCurrentDevice());
  int major = 0;
  int minor = 0;
  if (get_attribute == nullptr || get_attribute(&major, kMajor, device_index) != 0 ||
      get_attribute(&minor, kMinor, device_index) != 0) {
    throw Unavailable("there is no GPU ", device_index, " here");
  }
  return 10 * major + minor;
}

/// Loads what a package's code needs of libtorch. Throws `Unavailable` if its metadata asks for a
/// device or instructions that this host lacks, at the first of which the process would end.
/// `has_ptx` says that newer GPUs can compile its kernels for themselves.
void prepare_host_for(Texts metadata, int device_index, bool has_ptx) {
  void* libtorch = load_libtorch();
  const std::string device = metadata["AOTI_DEVICE_KEY"];
  if (device != "cpu" && !(device == "cuda" && at::hasCUDA()))
    throw Unavailable("it was compiled for ", printable(device),
                      ", and there is no such device here");

  utsname host{};
  uname(&host);
  const std::string machine = metadata.try_emplace("AOTI_MACHINE", host.machine).first->second;
  if (machine != host.machine)
    throw Unavailable("it was compiled for ", printable(machine), ", and this is ", host.machine);
  check_processor(metadata["AOTI_CPU_ISA"] + ' ' + metadata["dist_c10d.cpu_features"]);

  const auto needed = parse_integer(metadata["AOTI_COMPUTE_CAPABILITY"]);
  if (device != "cuda" || !needed) return;
  const int64_t offered = compute_capability(libtorch, device_index);
  if (offered < *needed || (offered / 10 != *needed / 10 && !has_ptx)) {
    throw Unavailable("it was compiled for a GPU of compute capability ", *needed / 10, ".",
                      *needed % 10, ", and this one has ", offered / 10, ".", offered % 10);
  }
}

void check_is_package(SavedFile::Kind kind) {
  using enum SavedFile::Kind;
  if (kind == Package) return;
  throw InvalidArgument("it is ", to_string(kind),
                        kind == TorchScript       ? ", which load opens"
                        : kind == ExportedProgram ? ", which Python's dist_c10d.package compiles"
                                                  : ", and load_package takes a .pt2");
}

/// Whether two tensors of one shape hold the same bits.
bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& x) {
    return x.clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
  };
  return bytes(a).equal(bytes(b));
}

Tensors run_checked(AOTIModelPackageLoader& loader, const Texts& renames, const Tensors& inputs) {
  PackageRun run{renames};
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(PackageRun::current, &run)] { PackageRun::current = outer; });
  try {
    return loader.run(inputs);
  } catch (const std::exception& error) {
    if (run.error) std::rethrow_exception(run.error);
    // An error from one of torch's own ops, on a group of ours, arrives as text.
    if (const auto ours = find_error_in(error.what())) throw_error(ours->kind(), ours->detail());
    throw;
  }
}

}  // namespace

Package load_package(const std::string& path, const PackageOptions& options) {
  Package package;
  while_loading(path, [&] {
    const SavedFile saved = examine(path, std::nullopt, options.model_name);
    check_is_package(saved.kind);
    const auto& [model, source, has_ptx] = saved.compiled;
    if (model.empty()) throw InvalidArgument("it holds several models; give model_name");
    bind_to_live_groups(saved.groups, options.groups, options.create_groups);
    const std::string file = expand_home(path);
    // libtorch parses every package's JSON into one static object, so threads get each other's.
    static Mutex loading;
    const MutexLock lock(loading);
    const auto found = AOTIModelPackageLoader::load_metadata_from_package(file, model);
    const Texts metadata(found.begin(), found.end());
    prepare_host_for(metadata, options.device_index, has_ptx);
    const auto description = metadata.find("dist_c10d.inputs");
    package.loaded_ = std::make_shared<Package::Loaded>(Package::Loaded{
        options.groups, metadata,
        description != metadata.end() ? ExpectedInputs::from_json(description->second)
                                      : ExpectedInputs::from_source(source),
        std::make_unique<AOTIModelPackageLoader>(file, model, /*run_single_threaded=*/false,
                                                 /*num_runners=*/1, options.device_index)});
  });
  return package;
}

Tensors Package::run(const Tensors& inputs) const {
  const auto& [renames, metadata, expected, loader] = *loaded_;
  if (!expected) {
    for (const at::Tensor& input : inputs) {
      if (!input.is_cpu() && metadata.at("AOTI_DEVICE_KEY") == "cpu")
        throw InvalidArgument("the package was compiled for the CPU, and an input is on ",
                              input.device());
    }
    return run_checked(*loader, renames, inputs);
  }
  const auto misplaced = expected->check(inputs);
  if (misplaced.empty()) [[likely]]
    return run_checked(*loader, renames, inputs);

  const c10::NoGradGuard no_grad;
  Tensors laid_out = inputs;
  Tensors before(inputs.size());
  for (const auto& wrong : misplaced) {
    const at::Tensor& input = inputs[wrong.index];
    const at::Tensor copy = at::empty_strided(input.sizes(), wrong.strides, input.options());
    if (elements_overlap(&copy)) expected->refuse(wrong, input);
    laid_out[wrong.index] = copy.copy_(input);
    before[wrong.index] = copy.clone();
  }
  Tensors outputs = run_checked(*loader, renames, laid_out);
  // The model may write to an input, as it does to a key-value cache. That may change another.
  for (const auto& [index, strides] : misplaced) {
    if (!have_same_bits(before[index], laid_out[index])) inputs[index].copy_(laid_out[index]);
  }
  return outputs;
}

const Texts& Package::metadata() const { return loaded_->metadata; }
AOTIModelPackageLoader& Package::loader() const { return *loaded_->loader; }

}  // namespace dist_c10d
