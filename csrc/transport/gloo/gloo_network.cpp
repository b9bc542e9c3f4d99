#include "transport/gloo/gloo_network.h"

#include <ATen/ops/from_blob.h>

#include "base/background.h"
#include "base/limits.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr std::string_view kInterrupted = "interrupted";
constexpr int kTagNeverSent = 255;

std::vector<at::Tensor> wrap(Bytes bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
}

/// Returns what went wrong, if anything did.
std::string wait_for(c10d::Work& work, Transfer& transfer) {
  try {
    // Deadlines are the monitor's: one that expired here would close every connection.
    if (!work.wait(kLongestTimeout)) return std::string(kInterrupted);
    if (transfer.label.peer == kAnyone) transfer.label.peer = work.sourceRank();
    return "";
  } catch (const std::exception& error) {
    return message_of(error);
  }
}

}  // namespace

void GlooNetwork::post(Transfer& transfer) {
  if (is_abandoned_) return transfer.end(kInterrupted);
  c10::intrusive_ptr<c10d::Work> work;
  try {
    work = start(transfer);
  } catch (const std::exception& error) {
    return transfer.end(message_of(error));
  }
  const std::lock_guard lock(mutex_);
  Line& line = line_for(transfer);
  if (line.empty()) {
    run_in_background([this, &line] { serve(line); });
    ++threads_;
  }
  line.emplace_back(&transfer, std::move(work));
}

c10::intrusive_ptr<c10d::Work> GlooNetwork::start(const Transfer& transfer) {
  auto tensors = wrap(transfer.bytes);
  const Transfer::Label& label = transfer.label;
  if (transfer.is_send) return gloo_->send(tensors, label.peer, label.tag());
  if (label.peer == kAnyone) return gloo_->recvAnysource(tensors, label.tag());
  return gloo_->recv(tensors, label.peer, label.tag());
}

GlooNetwork::Line& GlooNetwork::line_for(const Transfer& transfer) {
  const auto [peer, lane, origin] = transfer.label;
  const bool is_message = lane == Lane::Envelope || lane == Lane::Payload;
  return lines_[{is_message ? Lane::Payload : lane, transfer.is_send, is_message ? peer : 0}];
}

void GlooNetwork::serve(Line& line) {
  std::unique_lock lock(mutex_);
  for (bool has_more = true; has_more;) {
    Transfer& transfer = *line.front().first;
    auto work = line.front().second;
    const bool is_wanted = !is_abandoned_;
    lock.unlock();
    const std::string symptom = is_wanted ? wait_for(*work, transfer) : std::string(kInterrupted);
    lock.lock();
    line.pop_front();
    has_more = !line.empty();
    lock.unlock();
    work.reset();
    transfer.end(symptom);
    doorbell().ring();
    if (has_more) lock.lock();
  }
  --threads_;
}

void GlooNetwork::abandon() {
  {
    const std::lock_guard lock(mutex_);
    is_abandoned_ = true;
    for (const auto& [key, line] : lines_) {
      if (!line.empty()) line.front().second->abort();
    }
  }
  wait_uninterruptibly([&] { return threads_ == 0; }, kLongestTimeout);
}

// Gloo's thread spins when data comes for a transfer that was given up. Its abort() does nothing,
// but a wait that times out closes every connection.
void GlooNetwork::disconnect() {
  const std::shared_lock lock(closing_);
  if (!gloo_ || gloo_->getSize() == 1) return;
  std::byte unused{};
  auto tensors = wrap({&unused, 1});
  try {
    gloo_->recvAnysource(tensors, kTagNeverSent)->wait(Duration{1});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the timeout.
  }
}

void GlooNetwork::close() {
  abandon();
  const std::unique_lock lock(closing_);
  gloo_.reset();
}

}  // namespace dist_c10d
