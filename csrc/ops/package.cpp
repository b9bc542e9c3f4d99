#include "dist_c10d/package.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <sys/utsname.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <filesystem>

#include "dist_c10d/saved_file.h"
#include "ops/package_run.h"

namespace dist_c10d {

using torch::inductor::AOTIModelPackageLoader;
using Texts = std::map<std::string, std::string>;

struct Package::Loaded {
  Texts renames;
  Texts metadata;
  std::unique_ptr<AOTIModelPackageLoader> loader;
};

namespace {

void check_is_package(SavedFile::Kind kind) {
  using enum SavedFile::Kind;
  if (kind == Package) return;
  throw InvalidArgument("it is ", to_string(kind),
                        kind == TorchScript       ? ", which load opens"
                        : kind == ExportedProgram ? ", which Python's dist_c10d.package compiles"
                                                  : ", and load_package takes a .pt2");
}

/// Compiled code needs libtorch.so, which brings libtorch's part for GPUs. It lies beside the rest.
void load_libtorch() {
  Dl_info cpu_part{};
  dladdr(reinterpret_cast<void*>(&at::get_cpu_capability), &cpu_part);
  const auto path = std::filesystem::path(cpu_part.dli_fname).replace_filename("libtorch.so");
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr)
    throw Unavailable("a package needs libtorch.so: ", dlerror());
}

/// Otherwise its first instruction that this processor lacks would end the process.
void check_can_run_here(Texts metadata) {
  const std::string device = metadata["AOTI_DEVICE_KEY"];
  if (device != "cpu" && !(device == "cuda" && at::hasCUDA()))
    throw Unavailable("it was compiled for ", device, ", and there is no such device here");

  utsname host{};
  uname(&host);
  const std::string machine = metadata.try_emplace("AOTI_MACHINE", host.machine).first->second;
  const std::string needed = metadata["AOTI_CPU_ISA"];
  const std::string offered = at::get_cpu_capability();
  const auto lacks = [&](const char* vectors) {
    return needed.starts_with(vectors) && !offered.starts_with(vectors);
  };
  if (machine != host.machine || lacks("AVX") || lacks("AVX512")) {
    throw Unavailable("it was compiled for ", machine, " with ", needed, ", and this is ",
                      host.machine, " with ", offered);
  }
}

/// An error from one of torch's own ops, on a group of ours, arrives as text.
void rethrow_if_ours(const std::string& text) {
  for (uint8_t i = 0; i <= static_cast<uint8_t>(ErrorKind::StoreError); ++i) {
    const auto kind = static_cast<ErrorKind>(i);
    const std::string mark = c10::str("[dist_c10d:", to_string(kind), "] ");
    if (const size_t at = text.find(mark); at != std::string::npos) {
      const std::string detail = text.substr(at + mark.size());
      throw_error(kind, detail.substr(0, detail.find('\n')));
    }
  }
}

}  // namespace

Package load_package(const std::string& path, const PackageOptions& options) {
  Package package;
  while_loading(path, [&] {
    const SavedFile saved = examine(path);
    check_is_package(saved.kind);
    for (const ProcessGroup& handle : saved.groups) bind_to_live_group(handle, options.groups);
    const auto found = AOTIModelPackageLoader::load_metadata_from_package(path, "model");
    const Texts metadata(found.begin(), found.end());
    load_libtorch();
    check_can_run_here(metadata);
    package.loaded_ = std::make_shared<Package::Loaded>(Package::Loaded{
        options.groups, metadata,
        std::make_unique<AOTIModelPackageLoader>(path, "model", /*run_single_threaded=*/false,
                                                 /*num_runners=*/1, options.device_index)});
  });
  return package;
}

Tensors Package::run(const Tensors& inputs) const {
  for (const at::Tensor& input : inputs) {
    if (!input.is_cpu() && metadata().at("AOTI_DEVICE_KEY") == "cpu")
      throw InvalidArgument("the package was compiled for the CPU, and an input is on ",
                            input.device());
  }
  PackageRun run{loaded_->renames};
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(PackageRun::current, &run)] { PackageRun::current = outer; });
  try {
    return loader().run(inputs);
  } catch (const std::exception& error) {
    if (run.error) std::rethrow_exception(run.error);
    rethrow_if_ours(error.what());
    throw;
  }
}

const Texts& Package::metadata() const { return loaded_->metadata; }
AOTIModelPackageLoader& Package::loader() const { return *loaded_->loader; }

}  // namespace dist_c10d
