// What no library can beat, as a contender on two ranks under `dist-c10d launch`. Its "ping_pong"
// is a cache line's round trip, its "exchange" one copy within each rank, and its "all_gather" only
// makes a tensor. It has nothing to check.
#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "bench/sweep.h"

namespace dist_c10d::bench {
namespace {

struct Shared {
  alignas(128) std::atomic<int64_t> ball;
  alignas(128) std::atomic<int64_t> arrivals;
  double values[2][2];
};

Shared& map_shared(const std::string& path) {
  const int file = open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  TORCH_CHECK(ftruncate(file, sizeof(Shared)) == 0, "cannot make ", path);
  return *static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

std::optional<Trial> prepare(Shared& shared, const Case& job, Form form) {
  if (form != Form::OutOfPlace) return std::nullopt;
  if (job.collective == Collective::AllGather)
    return Trial{.run = repeat(job, std::make_shared<Buffers>(), [](int) { at::empty({2}); })};
  if (job.collective == Collective::PingPong) {
    const auto hit = [&shared, rank = job.rank](int) {
      int64_t hits = 0;
      while ((hits = shared.ball.load(std::memory_order_acquire)) % 2 != rank) {
      }
      shared.ball.store(hits + 1, std::memory_order_release);
    };
    return Trial{.run = repeat(job, std::make_shared<Buffers>(), hit)};
  }
  const at::Tensor both = at::empty({2, job.count});
  const auto bytes = std::as_writable_bytes(std::span(both.data_ptr<float>(), 2 * job.count));
  const auto from = bytes.first(bytes.size() / 2);
  const auto to = bytes.last(from.size());
  const auto buffers = std::make_shared<Buffers>(Buffers{from, to});
  buffers->write_input();
  return Trial{.run = repeat(job, buffers,
                             [both, from, to](int) { memcpy(to.data(), from.data(), to.size()); })};
}

int bench(const cli::Arguments& arguments) {
  Sweep sweep;
  cli::Options options("Takes turns with the contenders, to show the machine's limits.");
  add_sweep_options(options, sweep);
  options.parse_all(arguments);
  const int rank = std::stoi(std::getenv("RANK"));
  Shared& shared = map_shared(sweep.turns_folder + "/shared");
  int64_t round = 0;
  const auto largest = [&](double own) {
    auto& values = shared.values[++round % 2];
    values[rank] = own;
    for (++shared.arrivals; shared.arrivals < 2 * round;) {
    }
    return std::ranges::max(values);
  };
  run_sweep(sweep, {"limits", "cpu", "float32", sizeof(float), rank, 2,
                    std::bind_front(prepare, std::ref(shared)), largest});
  return 0;
}

}  // namespace
}  // namespace dist_c10d::bench

int main(int argc, char** argv) {
  return dist_c10d::cli::run_command("limits_bench", {argv + 1, argv + argc},
                                     dist_c10d::bench::bench);
}
