// UCX moves nothing unless some thread calls it. A thread that waits for a call does. When none
// does, a keeper does: it answers peers, and sleeps on the worker's descriptor for whoever sleeps
// on the doorbell.
#include <poll.h>

#include <unordered_map>
#include <utility>

#include "base/mutex.h"
#include "transport/network/ucx/endpoints.h"
#include "transport/network/ucx/plugin.h"
#include "transport/network/ucx/settings.h"
#include "transport/network/ucx/worker.h"

namespace dist_c10d {
namespace {

class UcxTransport final : public UcxPort {
 public:
  explicit UcxTransport(const UcxSettings& settings)
      : UcxPort(settings.doorbell, /*is_polled=*/true),
        worker_(std::make_unique<Worker>(settings.host)),
        address_(worker_->address()),
        endpoints_(worker_->get(), settings) {
    settings.run_in_background([this] { keep(); });
  }
  ~UcxTransport() override { stop_transfers(Stop::Abandon); }

  const std::string& address() const override { return address_; }
  void introduce(std::vector<std::string> addresses) override;
  void outlast_outages(Patience patience) override {
    const MutexLock lock(mutex_);
    endpoints_.outlast_outages(std::move(patience));
  }

  void post_transfer(Transfer& transfer) override;
  void before_sleep() override;

 private:
  enum class State : uint8_t { Open, Flushing, Abandoning, Closed };

  struct Pending {
    UcxTransport* transport;
    Transfer* transfer;
    void* request = nullptr;
  };

  bool poll() override;
  void stop_transfers(Stop manner) override;
  void keep();

  void start(Transfer& transfer) REQUIRES(mutex_);
  static ucs_status_ptr_t start_send(Pending& pending, const Endpoints::Peer& peer);
  ucs_status_ptr_t start_receive(Pending& pending) REQUIRES(mutex_);
  void end(Transfer& transfer, ucs_status_t status) REQUIRES(mutex_);
  /// Returns whether anything has moved.
  bool advance() REQUIRES(mutex_);
  void start_held() REQUIRES(mutex_);
  void wake_keeper() REQUIRES(mutex_);
  /// Lets UCX finish a request, but not for long.
  void await(void* request) REQUIRES(mutex_);
  void shut_down() REQUIRES(mutex_);

  Mutex mutex_;
  CondVar news_;
  std::unique_ptr<Worker> worker_ GUARDED_BY(mutex_);
  const std::string address_;
  State state_ GUARDED_BY(mutex_) = State::Open;
  Endpoints endpoints_ GUARDED_BY(mutex_);
  std::unordered_map<Transfer*, Pending> pending_ GUARDED_BY(mutex_);
  /// The sends among those whose peers have yet to answer a greeting, in order.
  std::vector<Transfer*> held_ GUARDED_BY(mutex_);
  /// Grows whenever a thread other than the keeper wants UCX.
  std::atomic<uint64_t> attention_ = 0;
  /// Until a transfer ends.
  bool has_sleeper_ GUARDED_BY(mutex_) = false;
  bool is_keeper_on_descriptor_ GUARDED_BY(mutex_) = false;
};

void UcxTransport::introduce(std::vector<std::string> addresses) {
  const MutexLock lock(mutex_);
  if (state_ != State::Open) return;
  wake_keeper();
  endpoints_.introduce(std::move(addresses));
}

void UcxTransport::post_transfer(Transfer& transfer) {
  ++attention_;
  const MutexLock lock(mutex_);
  if (state_ != State::Open) return transfer.end(kInterrupted);
  wake_keeper();
  pending_[&transfer] = {this, &transfer};
  start(transfer);
}

void UcxTransport::start(Transfer& transfer) {
  Pending& pending = pending_.at(&transfer);
  void* request = nullptr;
  if (transfer.is_send) {
    const Endpoints::Peer& peer = endpoints_.reach(transfer.label.peer);
    if (peer.status == UCS_INPROGRESS) return held_.push_back(&transfer);
    request = peer.status == UCS_OK ? start_send(pending, peer) : UCS_STATUS_PTR(peer.status);
  } else {
    request = start_receive(pending);
  }
  if (!pending_.contains(&transfer)) return;  // Its callback has run already.
  if (!UCS_PTR_IS_PTR(request)) return end(transfer, UCS_PTR_STATUS(request));
  pending.request = request;
}

ucs_status_ptr_t UcxTransport::start_send(Pending& pending, const Endpoints::Peer& peer) {
  const Transfer& transfer = *pending.transfer;
  const Transfer::Label& label = transfer.label;
  const ucp_request_param_t options{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.send =
                 [](void* request, ucs_status_t status, void* data) {
                   const Pending& sent = *static_cast<Pending*>(data);
                   sent.transport->mutex_.assume_held();
                   sent.transport->end(*sent.transfer, status);
                   ucp_request_free(request);
                 }},
      .user_data = &pending};
  const bool awaits_receive = label.lane == Lane::Partial || label.lane == Lane::Payload;
  return (awaits_receive ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
      peer.endpoint, transfer.bytes.data(), transfer.bytes.size(), peer.tags ^ label.tag(),
      &options);
}

ucs_status_ptr_t UcxTransport::start_receive(Pending& pending) {
  const Transfer& transfer = *pending.transfer;
  const Transfer::Label label = transfer.label;
  const ucp_request_param_t options{
      // Only the callback says who the sender was.
      .op_attr_mask =
          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
      .cb = {.recv =
                 [](void* request, ucs_status_t status, const ucp_tag_recv_info_t* info,
                    void* data) {
                   const Pending& received = *static_cast<Pending*>(data);
                   int& peer = received.transfer->label.peer;
                   if (status == UCS_OK) peer = sender_of(*info);
                   received.transport->mutex_.assume_held();
                   received.transport->end(*received.transfer, status);
                   ucp_request_free(request);
                 }},
      .user_data = &pending};
  return ucp_tag_recv_nbx(worker_->get(), transfer.bytes.data(), transfer.bytes.size(),
                          endpoints_.tags_from(label.peer) ^ label.tag(),
                          label.peer == kAnyPeer ? kLabelBits : ~ucp_tag_t{0}, &options);
}

void UcxTransport::end(Transfer& transfer, ucs_status_t status) {
  pending_.erase(&transfer);
  transfer.end(status == UCS_OK ? "" : ucs_status_string(status));
  has_sleeper_ = false;
  doorbell().ring();
}

bool UcxTransport::advance() {
  if (ucp_worker_progress(worker_->get()) == 0) return false;
  endpoints_.answer_greetings();
  start_held();
  return true;
}

void UcxTransport::start_held() {
  for (Transfer* transfer : std::exchange(held_, {})) start(*transfer);
}

bool UcxTransport::poll() {
  ++attention_;
  const MutexLock lock(mutex_);
  if (state_ != State::Open || !advance()) return false;
  wake_keeper();
  return true;
}

void UcxTransport::before_sleep() {
  const MutexLock lock(mutex_);
  has_sleeper_ = true;
  news_.notify_all();
}

void UcxTransport::wake_keeper() {
  if (std::exchange(is_keeper_on_descriptor_, false)) ucp_worker_signal(worker_->get());
}

void UcxTransport::keep() {
  MutexLock lock(mutex_);
  for (uint64_t seen = attention_; state_ == State::Open;) {
    if (endpoints_.retry_if_due()) start_held();
    if (!has_sleeper_ && std::exchange(seen, attention_) != attention_) {
      news_.wait_for(mutex_, timing::kUcxNap,
                     [&]() REQUIRES(mutex_) { return has_sleeper_ || state_ != State::Open; });
    } else if (!advance() && ucp_worker_arm(worker_->get()) == UCS_OK) {
      pollfd watched{.fd = worker_->descriptor(), .events = POLLIN};
      const int limit = endpoints_.awaits_retry() ? timing::kBetweenUcxRetries.count() : -1;
      is_keeper_on_descriptor_ = true;
      lock.unlock();
      ::poll(&watched, 1, limit);
      lock.lock();
      is_keeper_on_descriptor_ = false;
    }
  }
  shut_down();
  state_ = State::Closed;
  news_.notify_all();
}

void UcxTransport::await(void* request) {
  if (!UCS_PTR_IS_PTR(request)) return;
  const auto limit = std::chrono::steady_clock::now() + timing::kLongestFlush;
  while (ucp_request_check_status(request) == UCS_INPROGRESS &&
         std::chrono::steady_clock::now() < limit) {
    if (ucp_worker_progress(worker_->get()) == 0) ::poll(nullptr, 0, 1);
  }
  ucp_request_free(request);
}

void UcxTransport::shut_down() {
  if (state_ == State::Flushing) await(ucp_worker_flush_nbx(worker_->get(), &kPlain));
  for (const auto& [rank, peer] : endpoints_.peers()) {
    if (peer.endpoint != nullptr) await(ucp_ep_close_nbx(peer.endpoint, &kByForce));
  }
  for (Transfer* transfer : held_) end(*transfer, UCS_ERR_CANCELED);
  for (const auto& [transfer, pending] : std::unordered_map(pending_)) {
    if (pending_.contains(transfer)) ucp_request_cancel(worker_->get(), pending.request);
  }
  // A receive that is half done cannot be cancelled, but goes with its worker.
  worker_.reset();
  while (!pending_.empty()) end(*pending_.begin()->first, UCS_ERR_CANCELED);
}

void UcxTransport::stop_transfers(Stop manner) {
  const MutexLock lock(mutex_);
  if (state_ == State::Open) {
    state_ = manner == Stop::Close ? State::Flushing : State::Abandoning;
    wake_keeper();
    news_.notify_all();
  }
  news_.wait(mutex_, [&]() REQUIRES(mutex_) { return state_ == State::Closed; });
}

std::unique_ptr<UcxPort> open(const UcxSettings& settings) {
  return std::make_unique<UcxTransport>(settings);
}

}  // namespace
}  // namespace dist_c10d

extern "C" [[gnu::visibility("default")]] const dist_c10d::UcxPlugin dist_c10d_ucx_plugin{
    dist_c10d::open, dist_c10d::describe_settings};
