#pragma once

#include <map>
#include <string>

namespace dist_c10d {

/// Loads what a package's code needs of libtorch. Throws `Unavailable` if its metadata asks for a
/// device or instructions that this host lacks, at the first of which the process would end.
/// `has_ptx` says that newer GPUs can compile its kernels for themselves.
void prepare_host_for(std::map<std::string, std::string> metadata, int device_index, bool has_ptx);

}  // namespace dist_c10d
