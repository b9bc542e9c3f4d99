#include "bench/measure.h"

#include <chrono>
#include <cstring>

namespace dist_c10d::bench {
namespace {

using Words __attribute__((vector_size(16))) = uint32_t;
using Line = std::array<Words, 4>;

}  // namespace

// Plain stores and loads, as a kernel makes them. `memset` may go around the caches.
void Buffers::write_input() const {
  constexpr uint32_t kFloatOne = 0x3f800000;
  const Words ones = Words{} + kFloatOne;
  std::byte* at = input.data();
  for (size_t i = input.size() / sizeof(Line); i > 0; --i, at += sizeof(Line)) {
#pragma GCC unroll 4
    for (size_t word = 0; word < sizeof(Line); word += sizeof(Words))
      std::memcpy(at + word, &ones, sizeof(Words));
  }
  const Line line{ones, ones, ones, ones};
  std::memcpy(at, &line, input.size() % sizeof(Line));
}

void Buffers::read_output() const {
  const auto load = [](const std::byte* from) {
    Words words;
    std::memcpy(&words, from, sizeof(Words));
    return words;
  };
  Words sum{};
  const std::byte* at = output.data();
  for (size_t i = output.size() / sizeof(Line); i > 0; --i, at += sizeof(Line))
    sum += (load(at) + load(at + 16)) + (load(at + 32) + load(at + 48));
  Line rest;
  std::memcpy(&rest, at, output.size() % sizeof(Line));
  const uint32_t total = sum[0] + sum[1] + sum[2] + sum[3];
  asm volatile("" : : "m"(rest), "g"(total));  // Or nothing would be read.
}

int64_t count_wrong(const Contender& contender, const Case& job, const Trial& trial) {
  static std::vector<float> values;  // Kept, since touching new memory takes longer than the calls.
  job.make_input(values);
  trial.load(values);
  trial.run(1, /*touches=*/false);
  values.resize(job.output_count());
  trial.read(values);
  return static_cast<int64_t>(contender.largest(static_cast<double>(job.count_wrong(values))));
}

Timer::Timer(const Contender& contender, const Case& job, const Trial& trial, bool touches,
             double seconds_per_batch)
    : contender_(contender),
      trial_(trial),
      touches_(touches),
      fewest_calls_(job.collective == Collective::Broadcast ? job.ranks : 1) {
  // Asking twice keeps one stall from passing a tiny batch as long enough.
  for (int passes = 0; passes < 2; ++passes) {
    if (seconds_per_call() * static_cast<double>(calls_) >= seconds_per_batch / 2) continue;
    calls_ *= 2;
    passes = -1;
  }
}

void Timer::warm_up() const { trial_.run(std::max(calls_ / 4, fewest_calls_), touches_); }

double Timer::seconds_per_call() const {
  contender_.largest(0);  // Start together.
  const auto start = std::chrono::steady_clock::now();
  trial_.run(calls_, touches_);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return contender_.largest(elapsed.count()) / static_cast<double>(calls_);
}

}  // namespace dist_c10d::bench
