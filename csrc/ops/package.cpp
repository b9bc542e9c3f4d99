#include "dist_c10d/package.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>

#include "base/text.h"
#include "calls/overlap.h"
#include "dist_c10d/saved_file.h"
#include "ops/expected_inputs.h"
#include "ops/package_host.h"
#include "ops/package_run.h"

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

Tensors run_checked(AOTIModelPackageLoader& loader, const Texts& renames, const Tensors& inputs) {
  PackageRun run{renames};
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(PackageRun::current, &run)] { PackageRun::current = outer; });
  try {
    return loader.run(inputs);
  } catch (const std::exception& error) {
    if (run.error) std::rethrow_exception(run.error);
    rethrow_if_ours(error.what());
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
    for (const ProcessGroup& handle : saved.groups) bind_to_live_group(handle, options.groups);
    const std::string file = expand_home(path);
    // libtorch parses every package's JSON into one static object, so threads get each other's.
    static std::mutex loading;
    const std::scoped_lock lock(loading);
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
  for (const auto& wrong : misplaced) {
    const at::Tensor& input = inputs[wrong.index];
    const at::Tensor copy = at::empty_strided(input.sizes(), wrong.strides, input.options());
    if (elements_overlap(&copy)) expected->refuse(wrong, input);
    laid_out[wrong.index] = copy.copy_(input);
  }
  Tensors outputs = run_checked(*loader, renames, laid_out);
  // The model may write to an input, as it does to a key-value cache.
  for (const auto& [index, strides] : misplaced) {
    if (!have_same_bits(inputs[index], laid_out[index])) inputs[index].copy_(laid_out[index]);
  }
  return outputs;
}

const Texts& Package::metadata() const { return loaded_->metadata; }
AOTIModelPackageLoader& Package::loader() const { return *loaded_->loader; }

}  // namespace dist_c10d
