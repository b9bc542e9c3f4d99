#include "store/last_job.h"

#include <poll.h>

#include <map>

#include "base/process.h"
#include "base/socket.h"
#include "base/wire.h"

namespace dist_c10d {
namespace {

struct LastJobs {
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::string> keys;
};

/// Asks in the protocol of libtorch's `TCPStore`: a greeting with its magic number, then a check.
bool has_key(const Descriptor& server, const std::string& key, const Deadline& deadline) {
  constexpr std::string_view kGreetingAndCheck("\x00\xce\xf7\x85\x3c\x05", 6);
  constexpr char kIsThere = 0;
  const std::string question = std::string(kGreetingAndCheck) + encode(std::vector{"/" + key});
  char answer = ~kIsThere;
  send(server.get(), question.data(), question.size(), MSG_NOSIGNAL);
  if (wait_for(server, POLLIN, deadline)) recv(server.get(), &answer, 1, 0);
  return answer == kIsThere;
}

}  // namespace

void remember_job(const Endpoint& server, std::string key) {
  auto& [mutex, keys] = process_singleton<LastJobs>();
  const std::lock_guard lock(mutex);
  keys[{server.host, server.port}] = std::move(key);
}

void outwait_last_job(const Endpoint& server, const Deadline& deadline) {
  auto& [mutex, keys] = process_singleton<LastJobs>();
  std::unique_lock lock(mutex);
  const std::string key = keys[{server.host, server.port}];
  lock.unlock();
  if (key.empty()) return;
  for (const Address& address : Address::resolve(server.host, server.port)) {
    const Descriptor socket = connect_to(address, deadline);
    if (!socket || !has_key(socket, key, deadline) || wait_for(socket, POLLIN, deadline)) continue;
    throw StoreError("waited ", describe(deadline.timeout()),
                     " for rank 0 to destroy the last job's groups");
  }
}

}  // namespace dist_c10d
