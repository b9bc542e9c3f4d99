#pragma once

#include <memory>
#include <string>

#include "dist_c10d/backend/cpu/transport.h"
#include "dist_c10d/rendezvous/mesh.h"

namespace dist_c10d {

/// Why this process cannot use shared memory, or an empty string.
std::string probe_shm();

/// Every member calls this. Either all get a transport, or all get `Unavailable`, with the reason.
std::unique_ptr<Transport> connect_shm(Mesh& mesh, const Patience& patience);

}  // namespace dist_c10d
