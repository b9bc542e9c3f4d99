// Serves the AOTInductor packages that sharded_llama.py saved. server.h describes its use.
#include "../server.h"

#include <ATen/ops/empty.h>
#include <dist_c10d/package.h>

#include <iterator>
#include <sstream>

namespace {

Shard load_shard(const std::string& stem) {
  const dist_c10d::Package model = dist_c10d::load_package(stem + ".pt2");
  const auto numbers = [&](const std::string& key) {
    std::istringstream words(model.metadata().at(key));
    return std::vector(std::istream_iterator<int64_t>(words), {});
  };
  const at::Tensor cache = at::empty(numbers("cache_shape"));
  return {.vocabulary = numbers("vocabulary").at(0),
          .context = cache.size(0),
          .end_tokens = numbers("end_tokens"),
          .next_logits = [model, cache](const at::Tensor& tokens, int64_t cached) {
            return model.run({tokens, cache.narrow(0, 0, cached + tokens.numel())}).at(0);
          }};
}

}  // namespace

int main(int argc, char** argv) { return run_server("llama_server", load_shard, argc, argv); }
