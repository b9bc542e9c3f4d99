#include "transport/network/gloo/gloo_transport.h"

#include <ATen/ops/from_blob.h>

#include "base/background.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr int kTagNeverSent = 255;

std::vector<at::Tensor> wrap(Bytes bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
}

/// Returns what went wrong, if anything did.
std::string wait_for(c10d::Work& work, Transfer& transfer) {
  try {
    // Deadlines are the monitor's: one that expired here would close every connection.
    if (!work.wait(kLongestTimeout)) return std::string(kInterrupted);
    if (transfer.label.peer == kAnyPeer) transfer.label.peer = work.sourceRank();
    return "";
  } catch (const std::exception& error) {
    return message_of(error);
  }
}

}  // namespace

void GlooTransport::post_transfer(Transfer& transfer) {
  if (is_abandoned_) return transfer.end(kInterrupted);
  c10::intrusive_ptr<c10d::Work> work;
  try {
    work = start(transfer);
  } catch (const std::exception& error) {
    return transfer.end(message_of(error));
  }
  const MutexLock lock(mutex_);
  Line& line = line_for(transfer);
  if (line.empty()) {
    run_in_background([this, &line] { serve(line); });
    ++threads_;
  }
  line.emplace_back(&transfer, std::move(work));
}

c10::intrusive_ptr<c10d::Work> GlooTransport::start(const Transfer& transfer) {
  auto tensors = wrap(transfer.bytes);
  const Transfer::Label& label = transfer.label;
  if (transfer.is_send) return gloo_->send(tensors, label.peer, label.tag());
  if (label.peer == kAnyPeer) return gloo_->recvAnysource(tensors, label.tag());
  return gloo_->recv(tensors, label.peer, label.tag());
}

GlooTransport::Line& GlooTransport::line_for(const Transfer& transfer) {
  const auto [peer, lane, origin] = transfer.label;
  const bool is_message = lane == Lane::Envelope || lane == Lane::Payload;
  return lines_[{is_message ? Lane::Payload : lane, transfer.is_send, is_message ? peer : 0}];
}

void GlooTransport::serve(Line& line) {
  for (bool has_more = true; has_more;) {
    MutexLock lock(mutex_);
    auto [transfer, work] = line.front();
    const bool is_wanted = !is_abandoned_;
    lock.unlock();
    const std::string symptom = is_wanted ? wait_for(*work, *transfer) : std::string(kInterrupted);
    lock.lock();
    line.pop_front();
    has_more = !line.empty();
    lock.unlock();
    work.reset();
    transfer->end(symptom);
    doorbell().ring();
  }
  --threads_;
}

void GlooTransport::end_transfers() {
  {
    const MutexLock lock(mutex_);
    is_abandoned_ = true;
    for (const auto& [key, line] : lines_) {
      if (!line.empty()) line.front().second->abort();
    }
  }
  wait_uninterruptibly([&] { return threads_ == 0; }, kLongestTimeout);
}

// Gloo's thread spins when data comes for a transfer that was given up. Its abort() does nothing,
// but a wait that times out closes every connection.
void GlooTransport::close_connections() {
  const MutexLock lock(closing_);
  if (!gloo_ || gloo_->getSize() == 1) return;
  std::byte unused{};
  auto tensors = wrap({&unused, 1});
  try {
    gloo_->recvAnysource(tensors, kTagNeverSent)->wait(Duration{1});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the timeout.
  }
}

void GlooTransport::stop_transfers(Stop manner) {
  if (manner == Stop::Disconnect) return close_connections();
  end_transfers();
  if (manner == Stop::Abandon) return;
  const MutexLock lock(closing_);
  gloo_.reset();
}

}  // namespace dist_c10d
