#pragma once

#include <memory>

#include "dist_c10d/backend/cpu/transport.h"
#include "dist_c10d/rendezvous/mesh.h"

namespace dist_c10d {

/// Every member calls this, with a store that no other group uses.
std::unique_ptr<Transport> connect_gloo(Mesh& mesh, const Store& store, const Patience& patience);

}  // namespace dist_c10d
