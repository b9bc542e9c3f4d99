#include "transport/shm/uncached_copy.h"

#include <gtest/gtest.h>

#include <array>

namespace dist_c10d::testing {
namespace {

TEST(UncachedCopy, WritesItsBytesAndNoOthersAtEveryAlignment) {
  std::array<std::byte, 3 * kCacheLine + 2> source{};
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i + 1);

  for (size_t offset = 0; offset < kCacheLine; ++offset) {
    for (size_t size = 0; size <= source.size(); ++size) {
      alignas(kCacheLine) std::array<std::byte, 5 * kCacheLine> got{};
      auto expected = got;
      std::copy_n(source.begin(), size, expected.begin() + offset);
      copy_uncached({source.data(), size}, got.data() + offset);
      ASSERT_EQ(got, expected) << size << " bytes at offset " << offset;
    }
  }
}

}  // namespace
}  // namespace dist_c10d::testing
