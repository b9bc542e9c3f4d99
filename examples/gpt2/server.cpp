// Serves the TorchScript shards that sharded_gpt2.py saved. server.h describes its use.
#include "../server.h"

#include <dist_c10d/load.h>

namespace {

Shard load_shard(const std::string& stem) {
  auto model = dist_c10d::load(stem + ".pt");
  const c10::IValue cache = model.run_method("new_cache");
  return {.vocabulary = model.attr("vocabulary").toInt(),
          .context = model.attr("context").toInt(),
          .end_tokens = {model.attr("end_token").toInt()},
          .next_logits = [model, cache](const at::Tensor& tokens, int64_t cached) mutable {
            return model.forward({tokens, cache, cached}).toTensor();
          }};
}

}  // namespace

int main(int argc, char** argv) { return run_server("gpt2_server", load_shard, argc, argv); }
