// Serves the shards of a language model, with no Python:
//
//   dist-c10d launch -n 2 -- gpt2_server FOLDER [TOKENS]
//
// Rank 0 prints "ready", then reads prompts, each a line of token ids. It answers with up to TOKENS
// lines "token ID" and then "done SUMMARY", or with "refused REASON". The server ends with its
// input, or when any rank gets SIGTERM or SIGINT.
//
// With the launcher's --max-restarts, the survivors of a rank keep their shards and wait for its
// replacement. The answer in progress then goes on, unless it was rank 0, whose successor prints
// "ready" again.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

/// One rank's share of a model, with its key-value cache.
struct Shard {
  int64_t vocabulary;
  int64_t context;
  std::vector<int64_t> end_tokens;
  /// The logits of the token after `tokens`, which follow `cached` others.
  std::function<at::Tensor(const at::Tensor& tokens, int64_t cached)> next_logits;
};

/// Loads the file whose path is `stem` and the format's suffix. The group "tp" is live by then.
using ShardLoader = Shard (*)(const std::string& stem);

/// All of a server's `main`.
int run_server(const std::string& name, ShardLoader load, int argc, char** argv);
