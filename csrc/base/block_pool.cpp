#include "base/block_pool.h"

#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "base/bytes.h"
#include "base/mutex.h"
#include "base/process.h"

namespace dist_c10d::block_pool {
namespace {

// malloc keeps smaller blocks itself.
constexpr size_t kLeastKept = size_t{64} << 10;

/// It lies just before the data.
struct Block {
  void* allocation;
  size_t capacity;

  static Block* of(void* data) { return static_cast<Block*>(data) - 1; }
  void* data() { return this + 1; }
  bool is_large() const { return capacity >= kLeastKept; }
};

Block* allocate(size_t capacity) {
  const size_t total = capacity + c10::gAlignment;
  // glibc caches small blocks for each thread, but not for torch's `posix_memalign`.
  void* allocation = capacity >= kLeastKept ? c10::alloc_cpu(total) : ::operator new(total);
  static_assert(sizeof(Block) <= __STDCPP_DEFAULT_NEW_ALIGNMENT__);
  const size_t padding =
      c10::gAlignment - reinterpret_cast<uintptr_t>(allocation) % c10::gAlignment;
  return new (Block::of(static_cast<std::byte*>(allocation) + padding)) Block{allocation, capacity};
}

struct Pool {
  /// Frees the oldest blocks, until no more than this is left.
  void shrink_to(size_t most_blocks, size_t most_bytes) {
    while (blocks.size() > most_blocks || bytes > most_bytes) {
      bytes -= blocks.front()->capacity;
      c10::free_cpu(blocks.front()->allocation);
      blocks.erase(blocks.begin());
    }
  }

  std::vector<Block*> blocks;
  size_t bytes = 0;
};

Locked<Pool> lock_pool() { return process_singleton<Synchronized<Pool>>().lock(); }

}  // namespace

void* take(size_t bytes) {
  if (bytes < kLeastKept) return allocate(bytes)->data();
  // Sizes that differ by a little, as batches of uneven length do, share their blocks.
  const size_t capacity = round_up(bytes, std::bit_floor(bytes) / 8);
  {
    const auto pool = lock_pool();
    auto& blocks = pool->blocks;
    // The newest is the likeliest to be in a cache.
    const auto found =
        std::ranges::find(blocks.rbegin(), blocks.rend(), capacity, &Block::capacity);
    if (found != blocks.rend()) {
      Block* block = *found;
      blocks.erase(std::next(found).base());
      pool->bytes -= capacity;
      return block->data();
    }
  }
  return allocate(capacity)->data();
}

void give_back(void* data) {
  Block* block = Block::of(data);
  if (!block->is_large()) return ::operator delete(block->allocation);
  if (block->capacity > kMostBytesKept) return c10::free_cpu(block->allocation);
  const auto pool = lock_pool();
  pool->blocks.push_back(block);
  pool->bytes += block->capacity;
  pool->shrink_to(kMostBlocksKept, kMostBytesKept);
}

void clear() { lock_pool()->shrink_to(0, 0); }

size_t bytes_kept() { return lock_pool()->bytes; }

}  // namespace dist_c10d::block_pool
