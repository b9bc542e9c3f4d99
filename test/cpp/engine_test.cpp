// What the CPU engine costs, and what its kernels compute.
#include <ATen/ATen.h>

#include <thread>

#include "backend/cpu/kernel.h"
#include "backend/cpu/reduce.h"
#include "backend/cpu/schedule.h"
#include "calls/stage.h"
#include "support.h"
#include "transport/shm/shm_transport.h"

namespace dist_c10d::testing {
namespace {

/// Shared memory that is billed as a network would be.
class MeteredTransport final : public Transport {
 public:
  MeteredTransport(const std::shared_ptr<Segment>& segment, int rank, int size, size_t& sent)
      : inner_(segment, rank, size, {}), rank_(rank), sent_(sent) {}

  Traits traits() const override {
    return {.opening_bytes = 4096,
            .step_bytes = 32768,
            .pays_per_receiver = true,
            .halved_bytes = 65536};
  }
  void post_step(std::span<Header> headers, std::span<Parcel> parcels) override {
    inner_.post_step(headers, meter(parcels));
  }
  bool test_step(std::span<Header> headers, std::span<Parcel> parcels) override {
    return inner_.test_step(headers, parcels);
  }
  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override {
    return inner_.send(peer, envelope, payload, is_receiving);
  }
  const Envelope* peek(int peer) override { return inner_.peek(peer); }
  bool receive(int peer, Bytes payload) override { return inner_.receive(peer, payload); }
  Doorbell& doorbell() override { return inner_.doorbell(); }
  void disconnect() override { inner_.disconnect(); }
  void close() override { inner_.close(); }

 private:
  std::span<Parcel> meter(std::span<Parcel> parcels) {
    for (int peer = 0; peer < std::ssize(parcels); ++peer) {
      EXPECT_LE(parcels[peer].outgoing.size(), traits().step_bytes) << "extra memory is bounded";
      if (peer != rank_) sent_ += parcels[peer].outgoing.size();
    }
    return parcels;
  }

  ShmTransport inner_;
  int rank_;
  size_t& sent_;
};

constexpr int64_t kElements = 60 * 16 * 100;  // Whole cache lines for each of up to 6 members.
constexpr size_t kBytes = kElements * sizeof(float);

/// Each member starts with its rank plus one, and must end with `result`. Returns the most that any
/// of them sent.
size_t most_bytes_sent(int size, Primitive primitive, int root, int result) {
  const size_t total = Layout(size).total_bytes();
  const auto segment = std::make_shared<Segment>(Segment::create(total), total);
  const Members members(size);
  std::vector<size_t> sent(size);
  const auto take_part = [&](int rank) {
    const at::Tensor x = at::full({kElements}, rank + 1.0F);
    const Block block = Staging(/*on_cpu=*/true).update(x);
    const bool reduces = is_reduction(primitive);
    Collective call{.primitive = primitive, .dtype = at::kFloat, .root = root};
    call.sends.assign(size, reduces || rank == root ? block : Block());
    call.receives.assign(size, reduces ? block : Block());
    call.receives[root] = block;

    MeteredTransport transport(segment, rank, size, sent[rank]);
    Schedule schedule(transport, members, rank);
    for (schedule.start(call); !schedule.advance();) std::this_thread::yield();
    EXPECT_TRUE(x.eq(result).all().item<bool>());
  };
  {
    std::vector<std::jthread> threads(size);
    for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(take_part, rank);
  }
  return std::ranges::max(sent);
}

TEST(Schedule, ALargeReductionSendsNoMoreThanARing) {
  for (int size = 2; size <= 6; ++size) {
    EXPECT_EQ(most_bytes_sent(size, Primitive::AllReduce, 0, size * (size + 1) / 2),
              2 * kBytes * (size - 1) / size)
        << size << " members";
  }
}

TEST(Schedule, TheRootOfALargeBroadcastSendsAtMostTwoCopies) {
  EXPECT_LE(most_bytes_sent(6, Primitive::Broadcast, /*root=*/2, /*result=*/3), 2 * kBytes);
}

at::Tensor every_bit_pattern(at::ScalarType dtype) {
  return at::arange(1 << 16, at::kInt)
      .to(at::kShort)
      .view(dtype)
      .index_select(0, at::randperm(1 << 16));
}

template <class Reduce>
void expect_rounding_once(at::ScalarType dtype, Reduce reduce) {
  at::manual_seed(7);
  const Tensors operands = {every_bit_pattern(dtype), every_bit_pattern(dtype),
                            every_bit_pattern(dtype)};
  const at::Tensor a = operands[0].to(at::kFloat);
  const at::Tensor b = operands[1].to(at::kFloat);
  const at::Tensor c = operands[2].to(at::kFloat);
  const std::map<ReduceOp, at::Tensor> expected = {
      {ReduceOp::Sum, a + b + c},
      {ReduceOp::Avg, (a + b + c) / at::full_like(a, 3)},
      {ReduceOp::Product, a * b * c},
      {ReduceOp::Min, a.minimum(b).minimum(c)},
      {ReduceOp::Max, a.maximum(b).maximum(c)}};
  Staging staging(/*on_cpu=*/true);
  std::vector<const std::byte*> data;
  for (const Block& block : staging.read(operands)) data.push_back(block.bytes.data());
  for (const auto& [op, wide] : expected) {
    const at::Tensor result = at::empty({wide.numel() - 3}, dtype);  // It ends inside a stride.
    reduce(data, staging.write(result).bytes, op);
    const at::Tensor rounded = wide.narrow(0, 0, result.numel()).to(dtype);
    EXPECT_TRUE(at::allclose(result, rounded, 0, 0, /*equal_nan=*/true))
        << to_string(op) << " of " << dtype;
  }
}

TEST(Kernels, SixteenBitFloatsRoundOnceForEveryBitPattern) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    expect_rounding_once(dtype, [&](const auto& data, Bytes result, ReduceOp op) {
      reduce_in_order(data, result, dtype, op);
    });
  }
}

void expect_rounding_once_from(Kernel run, at::ScalarType dtype) {
  expect_rounding_once(dtype, [run](const auto& data, Bytes result, ReduceOp op) {
    run({data.data(), data.size(), result.data(), result.size(), op});
  });
}

TEST(Kernels, ThePortableKernelAgrees) {
  expect_rounding_once_from(kernel<BFloat16>, at::kBFloat16);
}

#if defined(__x86_64__)
TEST(Kernels, TheAvx2KernelsAgree) {
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "this processor lacks AVX2";
  expect_rounding_once_from(kAvx2Kernels.float16, at::kHalf);
  expect_rounding_once_from(kAvx2Kernels.bfloat16, at::kBFloat16);
}
#endif

}  // namespace
}  // namespace dist_c10d::testing
