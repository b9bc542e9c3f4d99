#pragma once

#include <functional>

#include "dist_c10d/store.h"

namespace dist_c10d {

/// Changes the list of ranks under `key`, which starts empty, and returns it as changed. If another
/// process changes it meanwhile, `amend` runs again, on that one's list.
std::vector<int> amend_rank_list(const Store& store, const std::string& key,
                                 const std::function<void(std::vector<int>&)>& amend);

}  // namespace dist_c10d
