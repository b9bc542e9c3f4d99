// A stranger with UCX of its own, which knows a worker's address and claims to be rank 1.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "base/background.h"
#include "base/hash.h"
#include "transport/network/ucx/plugin.h"

namespace dist_c10d::testing {
namespace {

constexpr Duration kTimeToArrive{20'000};
constexpr Duration kTimeToNotArrive{300};

/// Whether rank 0's message reaches rank 1, and rank 1's reaches rank 0.
std::pair<bool, bool> exchange_with(const SecretBits& bits_of_rank_1, Duration limit) {
  void* library = dlopen(DIST_C10D_UCX_PLUGIN, RTLD_NOW);
  const auto* plugin = static_cast<const UcxPlugin*>(dlsym(library, kUcxPluginSymbol));
  const SecretBits genuine = [](int purpose, int from, int to) {
    return digest(std::array{purpose, from, to});
  };
  std::array<int, 2> sent = {10, 11};
  std::array<int, 2> heard = {};
  std::array<Transfer, 4> transfers;
  const std::array ports = {
      plugin->open({0, "127.0.0.1", std::make_shared<Doorbell>(), run_in_background, genuine}),
      plugin->open(
          {1, "127.0.0.1", std::make_shared<Doorbell>(), run_in_background, bits_of_rank_1})};
  for (const int rank : {0, 1}) {
    ports[rank]->introduce({ports[0]->address(), ports[1]->address()});
    ports[rank]->post_transfer(
        transfers[rank].receiving({kAnyPeer, Lane::Envelope}, bytes_of(heard[rank])));
    ports[rank]->post_transfer(
        transfers[2 + rank].sending({1 - rank, Lane::Envelope}, bytes_of(sent[rank])));
  }
  Deadline(limit).poll_until([&] { return transfers[0].has_ended && transfers[1].has_ended; });
  for (const auto& port : ports) port->stop(Stop::Abandon);
  return {heard[1] == sent[0], heard[0] == sent[1]};
}

/// The genuine bits, but for one purpose.
SecretBits wrong_for(int wrong) {
  return [wrong](int purpose, int from, int to) {
    return digest(std::array{purpose, from, to}) + (purpose == wrong ? uint64_t{1} << 40 : 0);
  };
}

TEST(UcxStranger, NoTensorPassesWithoutEachOfTheSecrets) {
  EXPECT_EQ(exchange_with(wrong_for(-1), kTimeToArrive), std::pair(true, true));
  for (const int purpose : {0, 1, 2})
    EXPECT_EQ(exchange_with(wrong_for(purpose), kTimeToNotArrive), std::pair(false, false))
        << purpose;
}

}  // namespace
}  // namespace dist_c10d::testing
