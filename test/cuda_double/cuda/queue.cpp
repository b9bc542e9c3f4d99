#include "cuda/queue.h"

#include <csignal>
#include <cstdlib>
#include <random>
#include <thread>

namespace cuda_double {

bool Queue::Mark::is_reached() const {
  if (queue == nullptr) return true;
  const std::lock_guard lock(queue->mutex_);
  return queue->done_ >= position;
}

void Queue::Mark::wait() const {
  if (queue == nullptr) return;
  std::unique_lock lock(queue->mutex_);
  queue->changed_.wait(lock, [&] { return queue->done_ >= position; });
}

Queue::Mark Queue::push(Operation operation) {
  const std::lock_guard lock(mutex_);
  if (pushed_ == 0) std::thread(&Queue::serve, this).detach();
  operations_.push_back(std::move(operation));
  changed_.notify_all();
  return {this, ++pushed_};
}

void Queue::follow(const Mark& mark) {
  if (mark.queue != this && !mark.is_reached()) push([mark] { mark.wait(); });
}

Queue::Mark Queue::end() {
  const std::lock_guard lock(mutex_);
  return {this, pushed_};
}

void Queue::serve() {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);
  pthread_setname_np(pthread_self(), "cuda_double");

  const char* longest = std::getenv("CUDA_DOUBLE_DELAY_US");
  std::uniform_int_distribution delay(0, longest ? std::stoi(longest) : 0);
  std::minstd_rand random(gettid());
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return !operations_.empty(); });
    Operation operation = std::move(operations_.front());
    operations_.pop_front();
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(delay(random)));
    operation();
    operation = nullptr;
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

}  // namespace cuda_double
