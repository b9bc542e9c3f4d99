#include "store/connection.h"

#include "base/background.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {

StoreConnection::StoreConnection(std::shared_ptr<c10d::Store> store, std::string description,
                                 std::optional<Endpoint> endpoint)
    : store_(std::move(store)),
      description_(std::move(description)),
      endpoint_(std::move(endpoint)),
      fork_generation_(fork_generation()) {}

std::string StoreConnection::request(Duration timeout,
                                     std::function<std::string(c10d::Store&)> request) {
  if (endpoint_ && fork_generation_ != fork_generation()) {
    throw StoreError(description_, " was opened before this process was forked; open it again");
  }
  std::optional<std::optional<std::string>> answer;
  try {
    // The thread's reference ends with the request, so that the caller's can be the last one.
    answer = call_abandonably(Deadline(timeout),
                              [weak = weak_from_this(), timeout, request = std::move(request)] {
                                const auto self = weak.lock();
                                if (!self) return std::optional<std::string>();
                                const std::unique_lock turn(self->turn_, timeout);
                                return turn ? std::optional(request(*self->store_)) : std::nullopt;
                              });
  } catch (const std::exception& error) {
    is_broken_ = dynamic_cast<const std::system_error*>(&error) == nullptr;
    throw StoreError(description_, " failed: ", message_of(error));
  }
  if (!answer || !*answer) {
    throw StoreError(description_, " did not answer within ", describe(timeout));
  }
  return **std::move(answer);
}

}  // namespace dist_c10d
