// Serves a language model that `dist-c10d shard` saved, as one ordinary process with no Python:
//
//   text_server FOLDER [TOKENS]
//
// It prints "ready", then reads prompts, each a line of token ids. It answers with up to TOKENS
// lines "token ID" and then "done SUMMARY", or with "refused REASON". It ends with its input.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <dist_c10d/errors.h>
#include <dist_c10d/sharded.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <sstream>

namespace {

using Tokens = std::vector<int64_t>;

/// Empty unless the text has nothing else.
Tokens numbers_in(const std::string& text) {
  std::istringstream words(text + " 0");
  Tokens numbers(std::istream_iterator<int64_t>(words), {});
  if (!words.eof()) return {};
  numbers.pop_back();
  return numbers;
}

/// The likeliest token after `text`, of which the ranks have the first `cached` in their caches.
int64_t predict(const dist_c10d::ShardedModel& model, const Tokens& text, size_t cached) {
  const at::Tensor tokens = at::tensor(c10::ArrayRef(text).slice(cached)).unsqueeze(0);
  const c10::IValue result = model.forward({tokens, at::ones({1, std::ssize(text)}, at::kLong)});
  // A package has no names for its results.
  const c10::IValue logits = result.isTensor() ? result : result.toGenericDict().at("logits");
  return logits.toTensor()[0][-1].argmax().item<int64_t>();
}

int64_t next_token(const dist_c10d::ShardedModel& model, const Tokens& text, size_t cached) {
  try {
    return predict(model, text, cached);
  } catch (const dist_c10d::PeerLost& error) {
    std::cerr << "starting a replacement: " << error.detail() << '\n';
    model.reset();
    return predict(model, text, 0);
  }
}

void serve(const dist_c10d::ShardedModel& model, int64_t most_tokens) {
  const auto& facts = model.interface().metadata;
  TORCH_CHECK(facts.contains("context"), "this is no language model with a cache");
  const int64_t context = std::stoll(facts.at("context"));
  const int64_t vocabulary = std::stoll(facts.at("vocabulary"));
  const Tokens end_tokens = numbers_in(facts.at("end_tokens"));

  std::cout << std::unitbuf << std::fixed << std::setprecision(2) << "ready\n";
  for (std::string line; std::getline(std::cin, line);) {
    Tokens text = numbers_in(line);
    const auto is_token = [&](int64_t token) { return token >= 0 && token < vocabulary; };
    if (text.empty() || std::ssize(text) >= context || !std::ranges::all_of(text, is_token)) {
      std::cout << "refused a prompt is 1 to " << context - 1 << " token ids, each from 0 to "
                << vocabulary - 1 << '\n';
      continue;
    }
    std::vector<std::chrono::duration<double, std::milli>> steps;
    while (std::ssize(steps) < most_tokens && std::ssize(text) < context) {
      const auto start = std::chrono::steady_clock::now();
      text.push_back(next_token(model, text, steps.empty() ? 0 : text.size() - 1));
      steps.emplace_back(std::chrono::steady_clock::now() - start);
      std::cout << "token " << text.back() << '\n';
      if (std::ranges::count(end_tokens, text.back()) > 0) break;
    }
    // The median leaves out the pass over the prompt, and TorchScript's first, profiling runs.
    std::ranges::sort(steps);
    std::cout << "done " << steps.size() << " tokens, " << steps[steps.size() / 2].count()
              << " ms per token\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const int64_t most_tokens = argc == 3 ? std::strtoll(argv[2], nullptr, 10) : 32;
  if (argc < 2 || argc > 3 || argv[1][0] == '-' || most_tokens < 1) {
    std::cerr << "usage: text_server FOLDER [TOKENS], with TOKENS at least 1\n";
    return 2;
  }
  serve(dist_c10d::load_sharded(argv[1]), most_tokens);
} catch (const std::exception& error) {
  std::cerr << "text_server: " << dist_c10d::message_of(error) << '\n';
  return 1;
}
