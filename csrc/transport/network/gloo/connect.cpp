#include "transport/network/gloo/connect.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/background.h"
#include "base/process.h"
#include "base/timing.h"
#include "dist_c10d/errors.h"
#include "transport/network/gloo/gloo_transport.h"
#include "transport/network/gloo/stock_gloo.h"
#include "transport/network/trial.h"

namespace dist_c10d {
namespace {

struct GlooAddress {
  std::string key;
  std::string value;

  static void fields(auto& self, auto& visit) { visit(self.key, self.value); }
};

/// Gloo's store. It sets one key, to its address, and then reads the others'. They travel over the
/// members' links, where no stranger can read or change them.
class AddressBook final : public c10d::HashStore {
 public:
  AddressBook(std::promise<std::string> own, std::future<std::vector<std::string>> all)
      : own_(std::move(own)), all_(std::move(all)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    own_.set_value(encode(GlooAddress{key, {value.begin(), value.end()}}));
    for (const std::string& frame : all_.get()) {
      const auto address = decode<GlooAddress>(frame);
      HashStore::set(address.key, {address.value.begin(), address.value.end()});
    }
  }

 private:
  std::promise<std::string> own_;
  std::future<std::vector<std::string>> all_;
};

c10::intrusive_ptr<c10d::Backend> start_gloo(Bootstrap& bootstrap, const Deadline& deadline) {
  std::promise<std::string> tell_own;
  std::future<std::string> own = tell_own.get_future();
  // Dropping it releases a Gloo that is waiting for the addresses.
  std::promise<std::vector<std::string>> all;
  auto gloo = start_in_background(
      [book = c10::make_intrusive<AddressBook>(std::move(tell_own), all.get_future()),
       rank = bootstrap.rank(), size = bootstrap.size(), address = bootstrap.address(),
       limit = deadline.remaining()]() mutable {
        try {
          return make_stock_gloo(std::exchange(book, {}), rank, size, address, limit);
        } catch (const std::exception& error) {
          throw StoreError("Gloo could not connect: ", message_of(error));
        }
      });

  const auto wait_for = [&](auto& future) {
    while (future.wait_for(kWaitSlice) != std::future_status::ready) {
      bootstrap.check_connected();
      if (!deadline.lasts())
        throw StoreError("Gloo did not connect within ", describe(deadline.timeout()));
    }
    return future.get();
  };
  try {
    try {
      all.set_value(bootstrap.swap(wait_for(own), deadline));
    } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): Gloo says why, below.
    }
    return wait_for(gloo);
  } catch (const StoreError&) {
    bootstrap.check_connected();  // A better reason, if there is one.
    throw;
  }
}

}  // namespace

std::unique_ptr<NetworkTransport> connect_gloo(Bootstrap& bootstrap,
                                               const std::shared_ptr<Doorbell>& doorbell,
                                               const Deadline& deadline) {
  // Gloo's listener ends the process if it cannot accept. The vote makes members that are threads
  // of one process count together.
  constexpr int kBeyondConnections = 8;
  auto reserved = reserve_descriptors(bootstrap.size() + kBeyondConnections);
  bootstrap.vote("", deadline);
  reserved.clear();

  // Gloo's listener takes any connection that names a counter for the member with that counter. So
  // each member tries every other.
  const auto pairs =
      c10::fmap(all_ranks(bootstrap.size()), [](int peer) { return std::pair(peer, peer); });
  for (Duration patience = timing::kTimeToProve;; patience += timing::kTimeToProve) {
    auto network = std::make_unique<GlooTransport>(start_gloo(bootstrap, deadline), doorbell);
    bootstrap.vote("", deadline);
    const Deadline limit(std::min(patience, deadline.remaining()), [&] {
      deadline.lasts();
      bootstrap.check_connected();
    });
    const std::string objection =
        bootstrap.vote(run_trial(*network, bootstrap, Lane::Block, pairs, limit), deadline);
    if (objection.empty()) return network;
    network->stop(Stop::Disconnect);
    network->stop(Stop::Close);
    if (!deadline.lasts()) throw StoreError("Gloo could not connect: ", objection);
    if (bootstrap.rank() == 0) {
      TORCH_WARN("dist_c10d: Gloo connects again: ", objection);
    }
  }
}

}  // namespace dist_c10d
