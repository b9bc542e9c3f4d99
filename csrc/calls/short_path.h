#pragma once

#include "calls/call.h"
#include "frontend/frontend.h"

namespace dist_c10d {

/// Moves a small blocking message with no `Call`, staging or request, which take three times as
/// long as the move. It raises nothing about its arguments: whatever is unusual, wrong or late is
/// left to the general path.
class ShortPath {
 public:
  ShortPath(const char* name, const MessageOptions& options)
      : name_(name), options_(options), group_(Frontend::current().get_or_create(options.group)) {}

  /// Nothing unless it is fit for this path.
  std::optional<Message> message(P2POp::Kind kind, const at::Tensor& tensor, Rank peer) const {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!is_plain_cpu(impl) || !impl.is_contiguous() || has_met_autograd(tensor)) return {};
    const size_t size = impl.numel() * impl.itemsize();
    const size_t end = impl.storage_offset() * impl.itemsize() + size;
    if (size > kLargest || end > impl.unsafe_storage().nbytes()) return {};
    const std::optional<int> other = group_->find(peer);
    if (!other || other == group_->rank() || !group_->is_expected_by(options_.group)) return {};
    if (options_.timeout != kDefaultTimeout || !is_valid_tag(options_.tag)) return {};

    const bool is_send = kind == P2POp::Kind::Send;
    void* data = is_send ? const_cast<void*>(impl.data()) : impl.mutable_data();
    return Message{is_send, *other, options_.tag, tensor.scalar_type(),
                   Block{&tensor, {static_cast<std::byte*>(data), size}}};
  }

  bool try_move(const std::optional<Message>& message) const {
    if (!message || !group_->try_move(name_, *message)) return false;
    if (!message->is_send) note_write(*message->block.tensor);
    return true;
  }

  int global_rank(const Message& message) const {
    return group_->spec().global_ranks[message.peer];
  }

 private:
  static constexpr size_t kLargest = size_t{16} << 10;

  const char* name_;
  const MessageOptions& options_;
  const std::shared_ptr<Group> group_;
};

}  // namespace dist_c10d
