// Point-to-point messages. Those between two ranks with one tag keep their order, and none holds
// up a collective. A message must fit its buffer exactly, in dtype and in number of elements.
#pragma once

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct MessageOptions {
  ProcessGroup group;
  int64_t tag = 0;
  Duration timeout = kDefaultTimeout;
};

/// May block until the message is received.
DIST_C10D_API void send(const at::Tensor& tensor, Rank dst, const MessageOptions& options = {});
/// With no `src`, receives from anyone. Returns the sender's global rank.
DIST_C10D_API int recv(const at::Tensor& tensor, std::optional<Rank> src = {},
                       const MessageOptions& options = {});

DIST_C10D_API Work isend(const at::Tensor& tensor, Rank dst, const MessageOptions& options = {});
DIST_C10D_API Work irecv(const at::Tensor& tensor, std::optional<Rank> src = {},
                         const MessageOptions& options = {});

/// Sends and receives at once, so that a ring of members cannot deadlock. The two tensors may be
/// the same.
DIST_C10D_API void send_recv(const at::Tensor& send_tensor, Rank dst, const at::Tensor& recv_tensor,
                             Rank src, const MessageOptions& options = {});

/// The same for any number of messages, with a global rank for each. Unlike a batch it blocks, so a
/// graph can hold it.
DIST_C10D_API void send_recv_batch(const Tensors& send_tensors, const std::vector<int64_t>& dsts,
                                   const Tensors& recv_tensors, const std::vector<int64_t>& srcs,
                                   const MessageOptions& options = {});

/// One message of a batch.
struct P2POp {
  enum class Kind : uint8_t { Send, Receive };

  Kind kind;
  at::Tensor tensor;
  /// A receive with none is from anyone.
  std::optional<Rank> peer;
  int64_t tag = 0;
};

/// Starts messages that progress together, so that their order cannot deadlock, and returns a work
/// for each. If one is refused, none starts. The other ends need not be in batches.
DIST_C10D_API std::vector<Work> batch_isend_irecv(const std::vector<P2POp>& ops,
                                                  const ProcessGroup& group = {},
                                                  Duration timeout = kDefaultTimeout);

}  // namespace dist_c10d
