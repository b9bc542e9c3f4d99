#include "transport/gloo/connect.h"

#include "base/background.h"
#include "base/process.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"
#include "transport/gloo/gloo_network.h"
#include "transport/gloo/stock_gloo.h"

namespace dist_c10d {

std::unique_ptr<Network> connect_gloo(Bootstrap& bootstrap, const Store& store,
                                      std::shared_ptr<Doorbell> doorbell,
                                      const Deadline& deadline) {
  survive_broken_pipes();
  // Gloo's listener ends the process if it cannot accept. The vote makes members that are threads
  // of one process count together.
  constexpr int kBeyondConnections = 8;
  auto reserved = reserve_descriptors(bootstrap.size() + kBeyondConnections);
  bootstrap.vote("", deadline);
  reserved.clear();

  const auto view = c10::make_intrusive<StoreView>(store, deadline.remaining());
  const Deadline while_all_are_here(deadline.remaining(), [&] { bootstrap.check_connected(); });
  std::optional<c10::intrusive_ptr<c10d::Backend>> gloo;
  try {
    gloo = call_abandonably(while_all_are_here,
                            [view, rank = bootstrap.rank(), size = bootstrap.size(),
                             address = bootstrap.address(), limit = deadline.remaining()] {
                              try {
                                return make_stock_gloo(view, rank, size, address, limit);
                              } catch (const std::exception& error) {
                                throw StoreError("Gloo could not connect: ", message_of(error));
                              }
                            });
    if (!gloo) throw StoreError("Gloo did not connect within ", describe(deadline.timeout()));
  } catch (...) {
    view->cancel();
    bootstrap.check_connected();  // A better reason, if there is one.
    throw;
  }
  bootstrap.vote("", deadline);  // After this, nobody needs our keys.
  view->forget_own_keys();
  return std::make_unique<GlooNetwork>(*std::move(gloo), std::move(doorbell));
}

}  // namespace dist_c10d
