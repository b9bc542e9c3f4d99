#pragma once

#include "store/connection.h"

namespace dist_c10d {

/// Serves the store at `server`, or waits for it to be served. Throws `StoreError`.
Store open_tcp(Endpoint server, const Deadline& deadline);

// A rank that initialises again may be quicker than the server of its last job is to close.
// libtorch's client, cut off by that, prints stack traces and waits for seconds.

/// Notes that this process's job has begun on `server`, which will close when the job ends, and
/// that only this job's store has `key`.
void remember_job(const Endpoint& server, std::string key);
/// Returns once the server of that job has gone, if it was at this endpoint.
void outwait_last_job(const Endpoint& server, const Deadline& deadline);

}  // namespace dist_c10d
