#pragma once

#include <functional>

#include "store/signed_store.h"

namespace dist_c10d {

/// Changes the list of ranks under `name`, which starts empty, and returns it as changed. If
/// another process changes it meanwhile, `amend` runs again, on that one's list.
std::vector<int> amend_rank_list(const SignedStore& store, const std::string& name,
                                 const std::function<void(std::vector<int>&)>& amend);

}  // namespace dist_c10d
