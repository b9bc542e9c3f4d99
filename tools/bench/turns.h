// Being one of several contenders that take turns on the same cores. turns.py says whose turn it
// is.
#pragma once

#include <filesystem>

#include "bench/contender.h"

namespace dist_c10d::bench {

/// Each rank reads requests from the FIFO that has its number in `folder`, until it reads something
/// else, and sleeps between them. Rank 0 times one batch for each, and writes the answer to the
/// FIFO "answers".
void take_turns(const Contender& contender, const std::filesystem::path& folder,
                double seconds_per_batch);

}  // namespace dist_c10d::bench
