#pragma once

#include <caffe2/serialize/read_adapter_interface.h>

#include <memory>

namespace dist_c10d::torchbind {

/// Throws `InvalidArgument` if a record of a saved model differs from its checksum. libtorch writes
/// these but never reads them, so a damaged weight would load. A file that is no zip archive
/// passes.
void verify_checksums(const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& file);

}  // namespace dist_c10d::torchbind
