// Shared memory's synchronisation under ThreadSanitizer, with threads on one mapping in the place
// of processes. Steps and streams run at once, with random sizes, and with pauses long enough to
// send the others to sleep. It links no libtorch.
#include <algorithm>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

using namespace std::chrono_literals;

constexpr int kRounds = 600;
std::atomic<int> failures = 0;

void expect(bool holds, const char* what) {
  if (!holds && failures++ == 0) std::fprintf(stderr, "failed: %s\n", what);
}

/// Both ends derive the same bytes, mostly few.
std::vector<std::byte> payload(int round, int from, int to, size_t most) {
  std::minstd_rand random(1 + round * 4096 + from * 64 + to);
  random.discard(2);
  const size_t size = random() % (random() % 40 == 0 ? most : 100);
  return {size, static_cast<std::byte>(random())};
}

void dawdle(std::minstd_rand& random) {
  if (random() % 200 == 0) std::this_thread::sleep_for(5ms);
}

void take_steps(Transport& transport, int rank, int size) {
  std::minstd_rand random(rank + 1);
  const size_t most = transport.traits().step_bytes;
  std::vector<Header> headers(size);
  std::vector<Parcel> parcels(size);
  std::vector<std::vector<std::byte>> outgoing(size);
  for (int round = 0; round < kRounds; ++round) {
    const bool same_for_all = round % 3 == 0;
    for (int peer = 0; peer < size; ++peer) outgoing[peer] = payload(round, rank, peer, most);
    for (int peer = 0; peer < size; ++peer)
      parcels[peer].outgoing = outgoing[same_for_all ? 0 : peer];
    headers[rank].longest = round * size + rank;
    dawdle(random);
    transport.open(headers, parcels);
    dawdle(random);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const auto expected = payload(round, peer, same_for_all ? 0 : rank, most);
      expect(std::cmp_equal(headers[peer].longest, round * size + peer), "a header arrived");
      expect(std::equal(expected.begin(), expected.end(), parcels[peer].incoming),
             "a parcel arrived");
    }
  }
}

void use_stream(Transport& transport, int from, int to, bool is_writer) {
  std::minstd_rand random(from + 7 * to + is_writer);
  for (int round = 0; round < kRounds; ++round) {
    const auto expected = payload(round, from, to, 600'000);  // More than a ring holds.
    std::vector<std::byte> got(expected.size());
    dawdle(random);
    is_writer ? transport.write(to, expected) : transport.read(from, got);
    expect(is_writer || got == expected, "a message arrived");
  }
}

void expect_disconnection(auto wait) {
  try {
    wait();
    expect(false, "a hopeless wait ended");
  } catch (const Disconnected&) {  // NOLINT(bugprone-empty-catch)
  }
}

void run_member(const std::shared_ptr<Segment>& segment, int rank, int size) {
  // Many copies go around the cache, whatever the processor.
  ShmTransport transport(segment, rank, size, {.crowded = size > 2, .uncached_from = 70});
  {
    const std::jthread writer([&] { use_stream(transport, rank, (rank + 1) % size, true); });
    const std::jthread reader(
        [&] { use_stream(transport, (rank + size - 1) % size, rank, false); });
    take_steps(transport, rank, size);
  }
  // Rank 0 interrupts a wait of its own, and then its closing ends those of the others.
  std::byte never{};
  if (rank != 0) return expect_disconnection([&] { transport.read(0, {&never, 1}); });
  {
    const std::jthread waiter(
        [&] { expect_disconnection([&] { transport.read(1, {&never, 1}); }); });
    std::this_thread::sleep_for(20ms);
    transport.interrupt();
  }
  transport.close();
}

}  // namespace
}  // namespace dist_c10d

int main() {
  using namespace dist_c10d;
  for (const int size : {2, 3, 5}) {
    const size_t bytes = Layout(size).total_bytes();
    const auto segment = std::make_shared<Segment>(Segment::create(bytes), bytes);
    std::vector<std::jthread> members(size);
    for (int rank = 0; rank < size; ++rank)
      members[rank] = std::jthread(run_member, segment, rank, size);
  }
  return failures == 0 ? 0 : 1;
}
