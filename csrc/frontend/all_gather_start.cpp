#include "dist_c10d/all_gather_start.h"

#include <algorithm>
#include <array>

#include "base/process.h"
#include "frontend/init.h"

namespace dist_c10d {
namespace {

/// What a process says of one step: where its store is, if it serves one, or why the step failed.
struct Report {
  int32_t has_failed = 0;
  int32_t port = 0;
  std::array<char, 216> text{};
  /// From rank 0: a key for this job alone, so that the hosts need none in common.
  std::array<char, Key::kBytes> key{};

  void say(std::string_view words) { words.copy(text.data(), text.size() - 1); }
};

template <class T>
std::vector<T> gather(const AllGather& all_gather, const T& own, int64_t size) {
  std::vector<T> all(size);
  all_gather(&own, all.data(), sizeof(T));
  return all;
}

/// Returns rank 0's report once all have taken the step. If one fails, all throw.
Report take_step(const AllGather& all_gather, int64_t size,
                 const std::function<void(Report&)>& step) {
  Report own;
  try {
    step(own);
  } catch (const std::exception& error) {
    own = {.has_failed = 1};
    own.say(message_of(error));
  }
  const std::vector<Report> all = gather(all_gather, own, size);
  const auto failed = std::ranges::find(all, 1, &Report::has_failed);
  if (failed == all.end()) return all[0];
  throw StoreError("rank ", failed - all.begin(), " cannot open the store: ", failed->text.data());
}

}  // namespace

ProcessGroup init_from_all_gather(int64_t rank, int64_t size, const AllGather& all_gather,
                                  const StartOptions& options) {
  check_rank_and_size(rank, size);
  const std::vector<uint64_t> hosts = gather(all_gather, host_id(), size);

  std::optional<Store> store;
  const Report server = take_step(all_gather, size, [&](Report& report) {
    if (rank != 0) return;
    const bool is_one_host = std::ranges::count(hosts, hosts[0]) == size;
    const std::string address = is_one_host ? "127.0.0.1" : require_outward_address({});
    store = TCPStore(address, 0, {.is_master = true, .timeout = options.timeout});
    report.port = TCPStore::port_of(*store);
    report.say(address);
    Key::random().reveal().copy(report.key.data(), report.key.size());
  });
  // Otherwise, if rank 0 gave up below, a late process would wait for its store to appear.
  take_step(all_gather, size, [&](Report& /*report*/) {
    if (rank != 0) store = TCPStore(server.text.data(), server.port, {.timeout = options.timeout});
  });
  return init_with_key({.backend = options.backend,
                        .timeout = options.timeout,
                        .world_size = size,
                        .rank = rank,
                        .store = store,
                        .group_name = options.group_name},
                       Key({server.key.begin(), server.key.end()}));
}

}  // namespace dist_c10d
