#include "server.h"

#include <ATen/ops/tensor.h>
#include <dist_c10d/collectives.h>
#include <dist_c10d/setup.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <thread>
#include <utility>

namespace {

namespace dist = dist_c10d;
using namespace std::chrono_literals;
using Tokens = std::vector<int64_t>;

/// What rank 0 keeps through the loss of another.
struct Request {
  Tokens prompt;
  int64_t printed = 0;
};

/// Turns a signal into `Aborted` on every rank, whether they are idle or in a collective, and here
/// also during a wait for a replacement.
std::jthread abort_on_signal(const std::vector<dist::ProcessGroup>& groups) {
  static std::atomic<bool> signalled = false;
  for (const int signal : {SIGTERM, SIGINT}) std::signal(signal, [](int) { signalled = true; });
  return std::jthread([groups](const std::stop_token& finished) {
    for (; !finished.stop_requested(); std::this_thread::sleep_for(100ms)) {
      if (signalled) std::ranges::for_each(groups, &dist::ProcessGroup::abort);
    }
  });
}

/// Gives nothing once the input has ended or the group has failed.
std::optional<std::string> read_line(const dist::ProcessGroup& tp) {
  static std::string line;  // A failure may come in the middle of one.
  while (!tp.error()) {
    pollfd input{STDIN_FILENO, POLLIN};
    if (poll(&input, 1, /*timeout=*/100) <= 0) continue;
    char character = 0;
    const bool has_ended = read(STDIN_FILENO, &character, 1) <= 0;
    if (has_ended && line.empty()) break;
    if (has_ended || character == '\n') return std::exchange(line, {});
    line += character;
  }
  return std::nullopt;
}

/// The next prompt that the model can take. An empty one means that there are no more.
Tokens read_prompt(const Shard& shard, const dist::ProcessGroup& tp) {
  while (const auto line = read_line(tp)) {
    std::istringstream words(*line);
    Tokens prompt;
    int64_t token = 0;
    bool valid = true;
    while (valid && !(words >> std::ws).eof()) {
      valid = words >> token && token >= 0 && token < shard.vocabulary;
      prompt.push_back(token);
    }
    if (valid && !prompt.empty() && std::ssize(prompt) < shard.context) return prompt;
    std::cout << "refused a prompt is 1 to " << shard.context - 1 << " token ids, each from 0 to "
              << shard.vocabulary - 1 << '\n';
  }
  return {};
}

/// Decodes greedily. Every rank gets the same logits, so all pick the same token, and the
/// same again when a replacement has to fill its cache.
void answer(const Shard& shard, at::Tensor tokens, int64_t limit, int64_t& printed,
            std::ostream& out) {
  limit = std::min(limit, shard.context - tokens.numel());
  std::vector<std::chrono::duration<double, std::milli>> steps;
  for (int64_t cached = 0; std::ssize(steps) < limit;) {
    const auto start = std::chrono::steady_clock::now();
    const at::Tensor logits = shard.next_logits(tokens, cached);
    cached += tokens.numel();
    tokens = logits.argmax(0, /*keepdim=*/true);
    steps.emplace_back(std::chrono::steady_clock::now() - start);

    const auto token = tokens.item<int64_t>();
    if (std::ssize(steps) > printed) {
      out << "token " << token << '\n';
      ++printed;
    }
    if (std::ranges::count(shard.end_tokens, token) > 0) break;
  }
  // The median leaves out the pass over the prompt, and TorchScript's first, profiling runs.
  std::ranges::sort(steps);
  out << "done " << steps.size() << " tokens, " << steps[steps.size() / 2].count()
      << " ms per token\n";
}

void answer_prompts(const Shard& shard, const dist::ProcessGroup& tp, int64_t limit,
                    Request& request, std::ostream& out) {
  for (;; request = {}) {
    std::optional<at::Tensor> own;
    if (tp.rank() == 0) {
      if (request.prompt.empty()) request.prompt = read_prompt(shard, tp);
      own = at::tensor(request.prompt);
    }
    // The others sleep here for as long as it takes, yet wake if a rank is lost.
    const at::Tensor prompt = dist::share(own, 0, {.group = tp, .timeout = dist::kForever});
    if (prompt.numel() == 0) return;
    answer(shard, prompt, limit, request.printed, out);
  }
}

/// TorchScript keeps only the text of an error, and puts it after a traceback.
std::string cause_of(const std::exception& error) {
  const std::string text = error.what();
  const size_t ours = text.rfind("[dist_c10d:");
  return ours == std::string::npos ? text : text.substr(ours, text.find('\n', ours) - ours);
}

bool may_be_replaced(const std::string& cause) {
  const char* restarts = std::getenv("TORCHELASTIC_MAX_RESTARTS");
  return restarts != nullptr && restarts != std::string("0") &&
         cause.starts_with("[dist_c10d:PeerLost]") &&
         cause.find("was not replaced") == std::string::npos;
}

void serve(ShardLoader load, const std::string& folder, int64_t limit) {
  const c10::InferenceMode no_gradients;
  const auto world = dist::init_process_group();
  const auto tp = dist::new_group(world.ranks(), {.name = "tp"});
  const std::jthread watcher = abort_on_signal({world, tp});
  const Shard shard = load(folder + "/shard" + std::to_string(tp.rank()));

  std::ostream out(tp.rank() == 0 ? std::cout.rdbuf() : nullptr);
  out << std::unitbuf << std::fixed << std::setprecision(2);
  Request request;
  for (bool has_lost_a_rank = false, was_ready = false;; has_lost_a_rank = true) {
    try {
      // These meet the first two calls of the replacement's.
      if (has_lost_a_rank) {
        world.rebuild();
        tp.rebuild();
      }
      dist::barrier({.group = tp});
      if (!std::exchange(was_ready, true)) out << "ready\n";
      return answer_prompts(shard, tp, limit, request, out);
    } catch (const std::exception& error) {
      if (!may_be_replaced(cause_of(error))) throw;
      std::cerr << "waiting for a replacement: " + cause_of(error) + '\n';
    }
  }
}

}  // namespace

int run_server(const std::string& name, ShardLoader load, int argc, char** argv) {
  const int64_t limit = argc == 3 ? std::strtoll(argv[2], nullptr, 10) : 32;
  if (argc < 2 || argc > 3 || argv[1][0] == '-' || limit < 1) {
    std::cerr << "usage: " << name << " FOLDER [TOKENS], with TOKENS at least 1\n";
    return 2;
  }
  std::cout << std::unitbuf;
  try {
    serve(load, argv[1], limit);
  } catch (const std::exception& error) {
    const std::string cause = cause_of(error);
    if (!cause.starts_with("[dist_c10d:Aborted]")) {
      std::cerr << name + ": " + cause + '\n';
      return 1;
    }
  }
  dist::destroy_process_group();
  return 0;
}
