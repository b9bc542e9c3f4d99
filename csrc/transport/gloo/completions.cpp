#include "transport/gloo/completions.h"

#include <c10/util/ScopeExit.h>

#include "base/background.h"
#include "base/limits.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

struct Running {
  explicit Running(std::atomic<int>& count) : count(count) { ++count; }
  Running(const Running&) = delete;
  ~Running() { --count; }
  std::atomic<int>& count;
};

}  // namespace

void Completions::run(std::function<void()> task) {
  run_in_background([this, task = std::move(task), running = std::make_shared<Running>(running_)] {
    task();
    doorbell_.ring();
  });
}

void Completions::watch(Batch& batch) {
  batch.state = batch.transfers.empty() ? Batch::State::Over : Batch::State::Pending;
  if (batch.transfers.empty()) return;
  auto give_up = c10::make_scope_exit([&] { batch.transfers.clear(); });
  run([this, &batch] {
    for (const auto& [peer, transfer] : batch.transfers) {
      try {
        wait(*transfer);
      } catch (const std::exception& error) {
        batch.failure.emplace(peer, message_of(error));
        break;
      }
    }
    batch.transfers.clear();
    batch.state = Batch::State::Over;
  });
  give_up.release();
}

void Completions::wait(c10d::Work& transfer) {
  std::unique_lock lock(mutex_);
  if (is_aborted_) throw std::runtime_error("interrupted");
  const auto entry = awaited_.insert(awaited_.end(), &transfer);
  lock.unlock();
  const auto forget = c10::make_scope_exit([&] {
    lock.lock();
    awaited_.erase(entry);
  });
  // Deadlines are the monitor's: one that expired here would close every connection.
  if (!transfer.wait(kLongestTimeout)) throw std::runtime_error("interrupted");
}

void Completions::abort() {
  {
    const std::lock_guard lock(mutex_);
    is_aborted_ = true;
    for (c10d::Work* awaited : awaited_) awaited->abort();
  }
  wait_uninterruptibly([&] { return running_ == 0; }, kLongestTimeout);
}

}  // namespace dist_c10d
