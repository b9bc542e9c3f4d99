#pragma once

#include "dist_c10d/store.h"
#include "store/connection.h"

namespace dist_c10d {

/// Serves the store at `server`, or waits for it to be served. Throws `StoreError`.
Store open_tcp(Endpoint server, const Deadline& deadline);

}  // namespace dist_c10d
