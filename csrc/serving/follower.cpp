#include "dist_c10d/setup.h"
#include "serving/serving_rank.h"

namespace dist_c10d {
namespace {

/// Returns when the leader ends the set. The leader reports the errors in outcomes.
void obey_orders(ServingRank& self, bool& has_ever_joined) {
  for (c10::IValue result;; result = {}) {
    while (!self.has_joined()) self.join();
    has_ever_joined = true;
    Order order = receive_order(self.control(), self.interface(), self.gpu());
    if (order.kind == Order::Kind::Stop) return destroy_process_group();
    self.obey(std::move(order), result);
  }
}

bool answers(const Store& store) try { return store.num_keys() >= 0; } catch (const StoreError&) {
  return false;
}

}  // namespace

void follow(const std::string& folder, int64_t rank, const ShardedOptions& options) {
  const Manifest manifest = Manifest::read(folder);
  if (rank == -1) rank = manifest.size() - 1;
  if (rank < 1 || rank >= manifest.size()) {
    throw InvalidArgument("the set has ", manifest.size(),
                          " ranks, of which the leader runs rank 0, so rank ", rank,
                          " cannot follow");
  }
  const auto address = leader_address(options);
  if (!address)
    throw InvalidArgument("a follower needs its leader's address, as in DIST_C10D_LEADER");
  const TCPStore store(address->host, address->port, {.timeout = options.timeout});

  ServingRank self(manifest, static_cast<int>(rank), store, options.timeout, [] {});
  self.run_as_current([&] {
    for (bool has_ever_joined = false;;) {
      try {
        return obey_orders(self, has_ever_joined);
      } catch (const std::exception& error) {
        self.leave(message_of(error));
        if (!has_ever_joined || !answers(store)) throw;
      }
    }
  });
}

}  // namespace dist_c10d
