#pragma once

#include <memory>

#include "base/socket.h"

namespace dist_c10d {

/// Passes the connections that come to one address on to another, for as long as it lives.
/// libtorch's store takes a single listener, and this gives it a second.
class Forwarder {
 public:
  /// Throws `std::system_error` if no thread can be had.
  Forwarder(Descriptor listener, const Address& target);
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;
  /// Frees the port at once.
  ~Forwarder();

 private:
  std::shared_ptr<const Descriptor> listener_;
};

}  // namespace dist_c10d
