#include "transport/shm/uncached_copy.h"

#include <cstdint>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace dist_c10d {

#if defined(__x86_64__)

size_t least_uncached_bytes() {
  __builtin_cpu_init();
  // Below this, the trip to memory costs near cores more than it saves far ones.
  return __builtin_cpu_is("amd") ? size_t{8} << 10 : SIZE_MAX;
}

void copy_uncached(ConstBytes from, std::byte* to) {
  // Only whole lines, since memory has to read a line in order to change a part of it.
  const auto address = reinterpret_cast<uintptr_t>(to);
  const size_t begin = std::min(from.size(), round_up(address, kCacheLine) - address);
  const size_t end = from.size() - (from.size() - begin) % kCacheLine;
  for (size_t line = begin; line < end; line += kCacheLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from.data() + line);
    auto* target = reinterpret_cast<__m128i*>(to + line);
    for (size_t i = 0; i < kCacheLine / sizeof(__m128i); ++i) {
      _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
  copy_bytes(from.first(begin), to);
  copy_bytes(from.subspan(end), to + end);
  _mm_sfence();  // Alone among x86's stores, these can be overtaken by a later one.
}

#else

size_t least_uncached_bytes() { return SIZE_MAX; }

void copy_uncached(ConstBytes from, std::byte* to) { copy_bytes(from, to); }

#endif

}  // namespace dist_c10d
