#include "group/replay_watch.h"

#include <algorithm>
#include <thread>

#include "backend/plugins.h"
#include "backend/streams.h"
#include "base/background.h"
#include "base/text.h"
#include "base/timing.h"
#include "base/wire.h"

namespace dist_c10d {
namespace {

constexpr uint8_t kFlagClear = 0;
constexpr uint8_t kFlagSet = 1;
/// The host's own value. A flag that keeps it has seen no call end or begin.
constexpr uint8_t kFlagSeen = 2;
constexpr uint64_t kGraphsToldApart = 64;

}  // namespace

void ReplayWatch::capture(int peer, const c10::Stream& stream, Duration timeout,
                          c10::function_ref<void()> call) {
  if (timeout == kLongestTimeout || !watch_->has_links()) return call();
  const Key key{peer, timeout, capture_id(stream) % kGraphsToldApart};
  const NcclPlugin& plugin = *find_nccl_plugin();  // Only it notices a capture.
  MutexLock lock(mutex_);
  if (!flags_.contains(key)) {
    const Flag flag{plugin.new_flag(stream.device())};
    if (flags_.empty())
      run_in_background([self = shared_from_this()] { self->watch_until_failure(); });
    flags_.emplace(key, flag);
  }
  uint8_t* const byte = flags_.at(key).byte;
  lock.unlock();
  plugin.set_flag(stream, byte, kFlagSet);
  call();
  plugin.set_flag(stream, byte, kFlagClear);
}

std::optional<ReplayWatch::Key> ReplayWatch::find_overdue() {
  const MutexLock lock(mutex_);
  const auto now = waking_time();
  for (auto& [key, flag] : flags_) {
    uint8_t state = kFlagSet;
    if (std::atomic_ref(*flag.byte).compare_exchange_strong(state, kFlagSeen)) flag.set_at = now;
    if (state == kFlagSeen && now >= flag.set_at + key.timeout) return key;
  }
  return std::nullopt;
}

void ReplayWatch::watch_until_failure() {
  // A group that is closed counts as failed.
  for (; !watch_->has_failed(); std::this_thread::sleep_for(kWaitSlice)) {
    if (const auto overdue = find_overdue()) watch_->fail(name_the_missing(*overdue));
  }
}

Cause ReplayWatch::name_the_missing(const Key& key) {
  const Members& members = watch_->members();
  const bool of_messages = key.peer != GpuBackend::kEveryone;
  std::vector<int> awaited =
      of_messages ? std::vector{key.peer} : all_ranks(static_cast<int>(members.size()));
  std::erase_if(awaited, [&](int peer) { return &members[peer] == &watch_->self(); });
  const std::string question = encode(LaunchFrame{LaunchFrame::Type::AreYouReplaying, of_messages});
  for (const int peer : awaited) watch_->send_launch_frame(peer, question);
  std::this_thread::sleep_for(timing::kWaitForPongs);

  const MutexLock lock(mutex_);
  std::erase_if(awaited, [&](int peer) REQUIRES(mutex_) { return replaying_.contains(peer); });
  Cause cause{ErrorKind::Timeout,
              concat("after ", describe(key.timeout), ", a call in a CUDA graph ")};
  for (const int peer : awaited) cause.culprits.push_back(members[peer].global_rank);
  if (awaited.empty()) {
    cause.detail += "is not done, though every member is replaying one";
  } else {
    cause.detail += "waits for " + members[awaited[0]].name() + ", which is not replaying it";
    if (awaited.size() > 1) cause.detail += concat(", and for ", awaited.size() - 1, " more");
  }
  return cause;
}

void ReplayWatch::receive(int peer, const LaunchFrame& frame) {
  const MutexLock lock(mutex_);
  if (frame.type == LaunchFrame::Type::Replaying) {
    replaying_.insert(peer);
  } else if (std::ranges::any_of(flags_, [&](const auto& entry) {
               return entry.first.peer == (frame.of_messages ? peer : GpuBackend::kEveryone) &&
                      std::atomic_ref(*entry.second.byte) != kFlagClear;
             })) {
    watch_->send_launch_frame(peer, encode(LaunchFrame{LaunchFrame::Type::Replaying}));
  }
}

}  // namespace dist_c10d
