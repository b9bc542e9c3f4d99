#pragma once

#include <caffe2/serialize/read_adapter_interface.h>

#include <memory>
#include <string>
#include <vector>

namespace dist_c10d {

/// The names of a saved model's records, or none if the file is no zip archive. Throws
/// `InvalidArgument` if it is cut short, or a record differs from its checksum. libtorch writes
/// these but never reads them, so a damaged weight would load.
std::vector<std::string> verified_records(
    const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& file);

}  // namespace dist_c10d
