// The progress engine and shared memory under ThreadSanitizer, with threads on one mapping in the
// place of processes. Each member's collectives, sends and receives come from three threads at
// once, with random sizes, and with pauses long enough to send the others to sleep. Some calls are
// waited for, and some are left to the helper.
#include <algorithm>
#include <array>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "backend/cpu/transport_backend.h"
#include "group/progress.h"
#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

using namespace std::chrono_literals;
using Payload = std::vector<std::byte>;

constexpr int kRounds = 400;
constexpr size_t kLargestBytes = 600'000;  // More than a ring or a slot holds.
const CallInfo kCall{.timeout = 60s};
std::atomic<int> failures = 0;

void expect(bool holds, const char* what) {
  if (!holds && failures++ == 0) std::fprintf(stderr, "failed: %s\n", what);
}

/// Both ends derive the same bytes, mostly few.
Payload payload(int round, int from, int to) {
  std::minstd_rand random(1 + round * 4096 + from * 64 + to);
  random.discard(2);
  const size_t size = random() % (random() % 40 == 0 ? kLargestBytes : 100);
  return {size, static_cast<std::byte>(random())};
}

struct AllToAll final : CollectiveRequest {
  explicit AllToAll(CpuBackend& backend) : CollectiveRequest(kCall), backend(backend) {}
  bool advance() override {
    if (!std::exchange(is_posted, true)) backend.post(collective);
    return backend.advance_collective();
  }

  CpuBackend& backend;
  Collective collective{.primitive = Primitive::AllToAll};
  bool is_posted = false;
};

struct SendOrReceive final : MessageRequest {
  SendOrReceive(bool is_send, int peer, Payload& bytes)
      : MessageRequest(kCall, {.is_send = is_send, .peer = peer, .block = {.bytes = bytes}}) {}
  void deliver() override {}
};

class StressedMember final : public std::enable_shared_from_this<StressedMember>, Progress::Owner {
 public:
  StressedMember(const std::shared_ptr<Segment>& segment, int rank, int size)
      : rank_(rank),
        size_(size),
        // Many copies go around the cache, whatever the processor.
        backend_(std::make_shared<ShmTransport>(
                     segment, rank, size,
                     ShmTransport::Options{size > 2 ? Polling::Yield : Polling::Spin, 70}),
                 Members(size), rank),
        watch_(Members(size), rank, {}),
        progress_(*this, backend_, watch_) {}

  void run() {
    {
      const std::jthread sender([&] { transfer_all(rank_, (rank_ + 1) % size_); });
      const std::jthread receiver([&] { transfer_all((rank_ + size_ - 1) % size_, rank_); });
      exchange_all();
    }
    end_hopeless_wait();
  }

 private:
  bool end(Request& request) override {
    request.has_ended = true;
    return false;
  }
  std::shared_ptr<void> keep_alive() override { return shared_from_this(); }

  template <class Post>
  void complete(Request& request, std::minstd_rand& random, Post post) {
    if (random() % 200 == 0) std::this_thread::sleep_for(5ms);
    const bool is_neglected = random() % 10 == 0;
    request.is_blocking = !is_neglected && random() % 2 == 0;
    post();
    while (is_neglected && !request.has_ended) std::this_thread::sleep_for(100us);
    progress_.wait([&] { return request.has_ended.load(); });
    expect(!request.exception && !request.was_abandoned, "a call succeeded");
  }

  void post(MessageRequest& request) { progress_.post(std::array{&request}); }

  void exchange_all() {
    std::minstd_rand random(rank_ + 1);
    for (int round = 0; round < kRounds; ++round) {
      std::vector<Payload> outgoing(size_);
      std::vector<Payload> incoming(size_);
      AllToAll request(backend_);
      for (int peer = 0; peer < size_; ++peer) {
        outgoing[peer] = payload(round, rank_, peer);
        incoming[peer].resize(payload(round, peer, rank_).size());
        request.collective.sends.push_back({.bytes = outgoing[peer]});
        request.collective.receives.push_back({.bytes = incoming[peer]});
      }
      complete(request, random,
               [&] { progress_.post(request, [&] { request.call.number = round + 1; }); });
      for (int peer = 0; peer < size_; ++peer) {
        expect(incoming[peer] == payload(round, peer, rank_), "a block arrived");
      }
    }
  }

  void transfer_all(int from, int to) {
    const bool is_send = from == rank_;
    std::minstd_rand random(1 + from + 7 * to + is_send);
    for (int round = 0; round < kRounds; ++round) {
      const Payload expected = payload(round, from, to);
      Payload bytes = is_send ? expected : Payload(expected.size());
      SendOrReceive request(is_send, is_send ? to : from, bytes);
      if (random() % 2 == 0 || !progress_.try_move(request))
        complete(request, random, [&] { post(request); });
      expect(bytes == expected, "a message arrived");
    }
  }

  /// Rank 0 fails during a wait of its own, and then its closing ends those of the others.
  void end_hopeless_wait() {
    Payload never(1);
    SendOrReceive request(/*is_send=*/false, rank_ == 0 ? 1 : 0, never);
    const std::jthread failure([&] {
      if (rank_ != 0) return;
      std::this_thread::sleep_for(20ms);
      watch_.fail({ErrorKind::Aborted, "enough"});
      progress_.wake();
    });
    post(request);
    progress_.wait([&] { return request.has_ended.load(); });
    expect(rank_ == 0 ? request.was_abandoned : bool(request.exception), "a hopeless wait ended");
    if (rank_ == 0) backend_.close();
  }

  const int rank_;
  const int size_;
  TransportBackend backend_;
  Watch watch_;
  Progress progress_;
};

}  // namespace
}  // namespace dist_c10d

int main() {
  using namespace dist_c10d;
  for (const int size : {2, 3, 5}) {
    const size_t bytes = Layout(size).total_bytes();
    const auto segment = std::make_shared<Segment>(Segment::create(bytes), bytes);
    std::vector<std::jthread> members(size);
    for (int rank = 0; rank < size; ++rank) {
      members[rank] =
          std::jthread(&StressedMember::run, std::make_shared<StressedMember>(segment, rank, size));
    }
  }
  return failures == 0 ? 0 : 1;
}
