#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"

namespace dist_c10d {

class Watch;

/// The process's one thread that reads every group's links and keeps its deadlines, so that calls
/// need neither a clock nor a system call. It runs while there is a group to watch.
class Monitor {
 public:
  static Monitor& instance();

  void add(const std::shared_ptr<Watch>& watch);
  void remove(const Watch& watch);
  /// Calls `watch.read_link(peer)` whenever the socket has news, until it is closed.
  void listen(const Watch& watch, int peer, const Descriptor& socket);

 private:
  void run();
  std::shared_ptr<Watch> find(uint32_t id);
  std::vector<std::shared_ptr<Watch>> all();

  std::mutex mutex_;
  std::unordered_map<uint32_t, std::shared_ptr<Watch>> watches_;
  Descriptor epoll_;
  Descriptor wake_;
  Descriptor status_;
  bool running_ = false;
};

}  // namespace dist_c10d
