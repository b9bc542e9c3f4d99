#include "transport/network/ucx/connect.h"

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "base/background.h"
#include "base/process.h"
#include "base/text.h"
#include "base/timing.h"
#include "dist_c10d/errors.h"
#include "transport/network/trial.h"
#include "transport/network/ucx/plugin.h"

namespace dist_c10d {
namespace {

/// As it loads, UCX takes SIGHUP and the signals of faults, and sets a stack for them.
const UcxPlugin* load_keeping_signals() {
  std::array<struct sigaction, NSIG> actions{};
  stack_t stack{};
  for (int number = 1; number < NSIG; ++number) sigaction(number, nullptr, &actions[number]);
  sigaltstack(nullptr, &stack);
  const auto restore = c10::make_scope_exit([&] {
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction now{};
      sigaction(number, nullptr, &now);
      if (now.sa_handler != actions[number].sa_handler)
        sigaction(number, &actions[number], nullptr);
    }
    sigaltstack(&stack, nullptr);
  });
  void* library = load_plugin("ucx", DIST_C10D_UCX_LEFT_OUT_BECAUSE, RTLD_LOCAL);
  return static_cast<const UcxPlugin*>(dlsym(library, kUcxPluginSymbol));
}

const UcxPlugin& plugin() {
  static const UcxPlugin* const loaded = load_keeping_signals();
  return *loaded;
}

/// The fork generation that started UCX, or -1. A child has its descriptors, but not its thread.
std::atomic<int64_t> started_in = -1;

/// The members before and after this one, in a ring that changes host at every turn, if it can.
/// The leaders come together, since they need connections to each other anyway.
std::pair<int, int> place_in_ring(const Bootstrap& bootstrap) {
  const Placement placement(bootstrap.roster().host_ids());
  const int size = bootstrap.size();
  std::vector<int> ring = all_ranks(size);
  std::ranges::stable_sort(ring, {}, [&](int member) { return placement.local_rank(member); });
  const auto place = std::ranges::find(ring, bootstrap.rank()) - ring.begin();
  return {ring[(place + size - 1) % size], ring[(place + 1) % size]};
}

}  // namespace

std::string probe_ucx() {
  if (started_in >= 0 && started_in != fork_generation())
    return "UCX cannot run in a forked child of a process that has used it";
  try {
    plugin();
    return "";
  } catch (const Unavailable& error) {
    return error.detail();
  }
}

std::string describe_ucx(const std::string& host) { return plugin().describe(host); }

std::unique_ptr<NetworkTransport> connect_ucx(Bootstrap& bootstrap,
                                              const std::shared_ptr<Doorbell>& doorbell,
                                              const Deadline& deadline) {
  constexpr const char* kFailure = "ucx cannot join the members: ";
  started_in = fork_generation();
  // UCX may end the process if it runs out of descriptors as it starts.
  constexpr int kToStart = 32;
  reserve_descriptors(kToStart);
  const UcxSettings settings{
      bootstrap.rank(), bootstrap.address(), doorbell, run_in_background,
      [secret = bootstrap.roster().secret](int purpose, int from, int to) {
        return decode<uint64_t>(secret.sign("ucx", purpose, from, to).substr(0, sizeof(uint64_t)));
      }};
  std::unique_ptr<UcxPort> port;
  std::string objection;
  try {
    // UCX starts a thread, which must inherit a mask that leaves signals to the program.
    auto opened = call_abandonably(deadline, [settings] { return plugin().open(settings); });
    if (!opened) throw StoreError("UCX did not start within ", describe(deadline.timeout()));
    port = *std::move(opened);
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    objection = error.what();
  }
  bootstrap.require(objection, kFailure, deadline);
  port->introduce(bootstrap.swap(port->address(), deadline));
  const Deadline limit(std::min(timing::kLongestUcxTrial, deadline.remaining() / 2),
                       [&] { bootstrap.check_connected(); });
  objection = run_trial(*port, bootstrap, Lane::Payload, {place_in_ring(bootstrap)}, limit);
  bootstrap.require(objection, kFailure, deadline);
  const auto has_left = [departures = bootstrap.overlay().departures()](int rank) {
    return departures->at(rank).load();
  };
  port->outlast_outages({deadline.timeout(), has_left});
  return port;
}

}  // namespace dist_c10d
