#include "bench/measure.h"

#include <algorithm>
#include <chrono>

namespace dist_c10d::bench {
namespace {

constexpr int kBatches = 5;

double time_batch(const Contender& contender, const Trial& trial, int64_t calls) {
  contender.largest(0);  // Start together.
  const auto start = std::chrono::steady_clock::now();
  trial.run(calls);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return contender.largest(elapsed.count());
}

double time_call(const Contender& contender, const Trial& trial, int64_t calls, double seconds) {
  // The first calls pay for what is set up on demand. Finding a batch's length warms up the rest.
  trial.run(calls);
  // Asking twice keeps one stall from passing a tiny batch as long enough.
  for (int passes = 0; passes < 2;) {
    if (time_batch(contender, trial, calls) < seconds / kBatches / 2) {
      calls *= 2;
      passes = 0;
    } else {
      ++passes;
    }
  }

  std::array<double, kBatches> batches{};
  for (double& batch : batches) batch = time_batch(contender, trial, calls);
  std::ranges::sort(batches);
  return batches[kBatches / 2] / static_cast<double>(calls);
}

}  // namespace

std::optional<Measurement> measure(const Contender& contender, const Case& job, Placement placement,
                                   double seconds) {
  const std::optional<Trial> trial = contender.prepare(job, placement);
  if (!trial) return std::nullopt;
  static std::vector<float> values;  // Kept, since touching new memory takes longer than the calls.
  job.make_input(values);

  trial->load(values);
  const int64_t fewest_calls = job.collective == Collective::Broadcast ? job.ranks : 1;
  const double seconds_per_call = time_call(contender, *trial, fewest_calls, seconds);

  trial->load(values);
  trial->run(1);
  values.resize(job.output_count());
  trial->read(values);
  const double wrong = contender.largest(static_cast<double>(job.count_wrong(values)));
  return Measurement{seconds_per_call, static_cast<int64_t>(wrong)};
}

}  // namespace dist_c10d::bench
