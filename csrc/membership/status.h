// The process's side of `dist-c10d status`, whose own is tools/cli/status.cpp.
#pragma once

#include <memory>
#include <vector>

#include "base/descriptor.h"

namespace dist_c10d {

class Watch;

/// An abstract Unix socket named "dist_c10d.status.<uid>.<pid>.<nonce>". Empty on failure.
Descriptor listen_for_status();

/// Accepts those who have connected, and answers the process's own user in the background. For each
/// group it writes an id, a newline, the report and a null byte. It reads nothing.
void answer_status(const Descriptor& listener, std::vector<std::shared_ptr<Watch>> watches);

}  // namespace dist_c10d
