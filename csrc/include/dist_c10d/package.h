// Models that AOTInductor has compiled. They need only the core library.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "dist_c10d/process_group.h"

namespace torch::inductor {
class AOTIModelPackageLoader;
}

namespace dist_c10d {

struct PackageOptions {
  /// Renames the model's handles: `{{"tp", "tp.1"}}`. Names that torch's own ops hold are left
  /// alone.
  std::map<std::string, std::string> groups;
  /// Which GPU runs a package that is for one. By default, the one that it was compiled on.
  c10::DeviceIndex device_index = -1;
  /// Which model to open, in a package that holds several.
  std::string model_name;
  /// Joins the job, and creates the groups that the file records.
  bool create_groups = false;
};

/// Copies share the model, which runs one request at a time.
class DIST_C10D_API Package {
 public:
  /// Takes the model's tensor arguments in order, and returns its outputs likewise. It throws
  /// `InvalidArgument` for an input that the model was not compiled for, and copies one that only
  /// has other strides. An error of one of its calls keeps its type.
  Tensors run(const Tensors& inputs) const;

  /// What the package was given when it was made, and what AOTInductor says of it.
  const std::map<std::string, std::string>& metadata() const;
  /// torch's own, for the rest of its interface.
  torch::inductor::AOTIModelPackageLoader& loader() const;

 private:
  struct Loaded;
  friend Package load_package(const std::string& path, const PackageOptions& options);

  std::shared_ptr<Loaded> loaded_;
};

/// Verifies the file, and checks every handle in it against the live groups. Throws
/// `GroupNotFound`, `WrongShard`, `InvalidArgument` for a bad file, or `Unavailable` for one that
/// is for another device or processor.
DIST_C10D_API Package load_package(const std::string& path, const PackageOptions& options = {});

}  // namespace dist_c10d
