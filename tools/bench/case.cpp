#include "bench/case.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <span>

namespace dist_c10d::bench {
namespace {

/// Inputs repeat a pattern, which makes them quick to write and check. Its length is a prime, so
/// that data that lands a part or a chunk away from its place does not match.
constexpr size_t kPeriod = 4093;
using Pattern = std::vector<float>;

Pattern input_pattern(int rank, int ranks) {
  const int largest = std::max(127 / ranks, 1);
  std::mt19937 random(rank);
  Pattern pattern(kPeriod);
  for (float& value : pattern) value = static_cast<float>(random() % (largest + 1));
  return pattern;
}

Pattern sum_pattern(int ranks) {
  Pattern sum(kPeriod);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sum, input_pattern(rank, ranks), sum.begin(), std::plus());
  }
  return sum;
}

/// Compares `values` with the repeated pattern, from element `offset` of it on.
int64_t count_differences(std::span<const float> values, Pattern pattern, int64_t offset = 0) {
  std::ranges::rotate(pattern, pattern.begin() + offset % std::ssize(pattern));
  int64_t differences = 0;
  for (size_t begin = 0; begin < values.size(); begin += kPeriod) {
    const auto piece = values.subspan(begin, std::min(kPeriod, values.size() - begin));
    differences += std::transform_reduce(piece.begin(), piece.end(), pattern.begin(), 0,
                                         std::plus(), std::not_equal_to());
  }
  return differences;
}

}  // namespace

Case::Case(Collective collective, int64_t bytes, int64_t element_size, int rank, int ranks)
    : collective(collective), rank(rank), ranks(ranks) {
  const bool whole = collective == Collective::AllReduce || collective == Collective::Broadcast ||
                     is_of_messages();
  const int64_t parts = whole ? 1 : ranks;
  count = std::max<int64_t>(bytes / element_size / parts, 1) * parts;
}

double Case::bus_factor() const {
  if (collective == Collective::Broadcast || collective == Collective::Exchange) return 1;
  if (collective == Collective::PingPong) return 2;
  return (collective == Collective::AllReduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

void Case::make_input(std::vector<float>& values) const {
  const Pattern pattern = input_pattern(rank, ranks);
  values.clear();
  while (const int64_t left = input_count() - std::ssize(values)) {
    values.insert(values.end(), pattern.begin(),
                  pattern.begin() + std::min<int64_t>(left, kPeriod));
  }
}

int64_t Case::count_wrong(const std::vector<float>& output) const {
  if (collective == Collective::AllReduce) return count_differences(output, sum_pattern(ranks));
  if (collective == Collective::Broadcast)
    return count_differences(output, input_pattern(0, ranks));
  if (collective == Collective::ReduceScatter) {
    return count_differences(output, sum_pattern(ranks), rank * part());
  }
  if (collective == Collective::PingPong) {
    return has_partner() ? count_differences(output, input_pattern(partner(), ranks)) : 0;
  }
  if (collective == Collective::Exchange) {
    return count_differences(output, input_pattern(previous(), ranks));
  }
  const int64_t offset = collective == Collective::AllToAll ? rank * part() : 0;
  int64_t wrong = 0;
  for (int source = 0; source < ranks; ++source) {
    const auto received = std::span(output).subspan(source * part(), part());
    wrong += count_differences(received, input_pattern(source, ranks), offset);
  }
  return wrong;
}

}  // namespace dist_c10d::bench
