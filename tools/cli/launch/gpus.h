#pragma once

namespace dist_c10d::cli {

/// How many GPUs a rank would see. The driver is asked, so CUDA_VISIBLE_DEVICES counts.
int count_gpus();

}  // namespace dist_c10d::cli
