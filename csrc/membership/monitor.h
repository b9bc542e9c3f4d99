#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"

namespace dist_c10d {

class Watch;

/// The process's one thread that reads the links and keeps every group's deadlines, so that calls
/// need neither a clock nor a system call. It runs while there is a group to watch.
class Monitor {
 public:
  static Monitor& instance();

  void add(const std::shared_ptr<Watch>& watch);
  void remove(const Watch& watch);
  /// For a watch that has been added, and has a channel.
  void listen_to_links();

 private:
  void run();
  std::vector<std::shared_ptr<Watch>> all();

  std::mutex mutex_;
  std::unordered_map<uint32_t, std::shared_ptr<Watch>> watches_;
  Descriptor epoll_;
  Descriptor wake_;
  Descriptor status_;
  bool running_ = false;
};

}  // namespace dist_c10d
