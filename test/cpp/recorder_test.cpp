#include "group/recorder.h"

#include <gtest/gtest.h>

#include <thread>

namespace dist_c10d {
namespace {

constexpr int64_t kBytes = 8;

void record_call(Recorder& recorder) {
  recorder.end(recorder.begin({.name = "all_reduce", .bytes = kBytes}), kBytes, {}, false);
}

TEST(Recorder, ShowsACallAsSoonAsItEnds) {
  Recorder recorder;
  for (int calls = 1; calls <= 300; ++calls) {
    record_call(recorder);
    if (calls % 2 == 0) {
      ASSERT_EQ(recorder.totals().calls, calls);
    } else {
      ASSERT_EQ(recorder.recent().back().state, CallRecord::State::Done);
    }
  }
}

TEST(Recorder, CountsEachCallOnceWhileAnotherThreadRecordsMessages) {
  constexpr int64_t kCallsPerThread = 200'000;
  Recorder recorder;
  std::jthread messages([&] {
    for (int64_t i = 0; i < kCallsPerThread; ++i)
      recorder.end(recorder.begin({.name = "send"}), 1, {}, false);
  });
  for (int64_t i = 0; i < kCallsPerThread; ++i) record_call(recorder);
  messages.join();
  EXPECT_EQ(recorder.totals().calls, 2 * kCallsPerThread);
  EXPECT_EQ(recorder.totals().bytes, (kBytes + 1) * kCallsPerThread);
}

}  // namespace
}  // namespace dist_c10d
