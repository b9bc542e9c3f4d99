#include "dist_c10d/run_local.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "base/process.h"
#include "dist_c10d/setup.h"
#include "frontend/backend_names.h"
#include "frontend/init.h"

namespace dist_c10d {

namespace {

/// The ranks share libtorch's pool for forked tasks, and a task that waits in a collective holds
/// its thread. The pool's size can be set only once, and only before its first use.
void make_room_for_forked_tasks(int64_t world_size) {
  const int wanted = std::max(2 * static_cast<int>(world_size), 16);
  try {
    if (std::cmp_less(at::get_num_interop_threads(), wanted)) at::set_num_interop_threads(wanted);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it is too late.
  }
}

}  // namespace

struct LocalJob::State {
  std::string backend;
  HashStore store;
  Key key = Key::random();
  std::vector<std::shared_ptr<Frontend>> frontends;
  Synchronized<std::exception_ptr> first_error;
};

LocalJob::LocalJob(int64_t world_size, const std::string& backend)
    : state_(std::make_shared<State>()) {
  check_rank_and_size(0, world_size);
  state_->backend = canonical_backend(backend);
  for (int64_t rank = 0; rank < world_size; ++rank) {
    state_->frontends.push_back(std::make_shared<Frontend>());
  }
  make_room_for_forked_tasks(world_size);
  allow_many_descriptors();  // Both ends of every pair's sockets are in this process.
}

void LocalJob::run_rank(int rank, const std::function<void()>& body) const {
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      if (const auto first = state_->first_error.lock(); !first.value)
        first.value = std::current_exception();
      abort(concat("rank ", rank, " of run_local raised an exception"));
    }
  };
  state_->frontends.at(rank)->run_as_current([&] {
    attempt([&] {
      init_with_key({.backend = state_->backend,
                     .world_size = std::ssize(state_->frontends),
                     .rank = rank,
                     .store = state_->store},
                    state_->key);
      body();
    });
    attempt([] { destroy_process_group(); });
  });
}

void LocalJob::run(const std::function<void(int)>& body) const {
  run_on_new_threads(static_cast<int>(state_->frontends.size()),
                     [&](int rank) { run_rank(rank, [&] { body(rank); }); });
  rethrow_first_error();
}

void LocalJob::abort(const std::string& reason) const {
  for (const auto& frontend : state_->frontends) frontend->abort(reason);
}

void LocalJob::rethrow_first_error() const {
  if (const std::exception_ptr first = state_->first_error.lock().value)
    std::rethrow_exception(first);
}

}  // namespace dist_c10d
