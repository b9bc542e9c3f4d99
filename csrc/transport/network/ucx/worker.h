#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>

namespace dist_c10d {

/// A UCX worker, with a context of its own. One thread at a time may use it.
class Worker {
 public:
  /// It uses the RDMA devices, and TCP on the interface that has the numeric address `host`, unless
  /// the site says otherwise. Throws `std::runtime_error`.
  explicit Worker(const std::string& host);

  ucp_worker_h get() const { return worker_.get(); }
  std::string address() const;
  /// Once the worker has been armed, this becomes readable when it has something to do.
  int descriptor() const { return descriptor_; }

 private:
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  int descriptor_ = -1;
};

}  // namespace dist_c10d
