// UCX moves nothing unless some thread calls it. A thread that waits for a call does. When none
// does, a keeper does: it answers peers, and sleeps on the worker's descriptor for whoever sleeps
// on the doorbell.
#include <poll.h>

#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "transport/ucx/endpoints.h"
#include "transport/ucx/plugin.h"
#include "transport/ucx/settings.h"
#include "transport/ucx/worker.h"

namespace dist_c10d {
namespace {

using namespace std::chrono_literals;

// Every message would wake a keeper on the descriptor, so it naps for as long as others call UCX.
constexpr auto kNap = 1ms;
// For what has been sent, but has yet to leave the process.
constexpr auto kLongestFlush = 1s;
constexpr std::string_view kInterrupted = "interrupted";

class UcxNetwork final : public UcxPort {
 public:
  explicit UcxNetwork(const UcxSettings& settings)
      : UcxPort(settings.doorbell),
        worker_(std::make_unique<Worker>(settings.host)),
        address_(worker_->address()),
        endpoints_(worker_->get(), settings) {
    settings.run_in_background([this] { keep(); });
  }
  ~UcxNetwork() override { stop(State::Abandoning); }

  const std::string& address() const override { return address_; }
  void introduce(std::vector<std::string> addresses) override;
  void outlast_outages(Patience patience) override {
    const std::lock_guard lock(mutex_);
    endpoints_.outlast_outages(std::move(patience));
  }

  void post(Transfer& transfer) override;
  bool is_polled() const override { return true; }
  bool progress() override;
  void before_sleep() override;
  void abandon() override { stop(State::Abandoning); }
  void disconnect() override { stop(State::Abandoning); }
  void close() override { stop(State::Flushing); }

 private:
  enum class State : uint8_t { Open, Flushing, Abandoning, Closed };

  struct Pending {
    UcxNetwork* network;
    Transfer* transfer;
    void* request = nullptr;
  };

  // These expect `mutex_` to be held.
  void start(Transfer& transfer);
  static ucs_status_ptr_t start_send(Pending& pending, const Endpoints::Peer& peer);
  ucs_status_ptr_t start_receive(Pending& pending);
  void end(Transfer& transfer, ucs_status_t status);
  /// Returns whether anything has moved.
  bool advance();
  void start_held();
  void wake_keeper();
  void shut_down();

  void keep();
  void stop(State manner);

  std::unique_ptr<Worker> worker_;
  const std::string address_;

  std::mutex mutex_;
  std::condition_variable news_;
  State state_ = State::Open;
  Endpoints endpoints_;
  std::unordered_map<Transfer*, Pending> pending_;
  /// The sends among those whose peers have yet to answer a greeting, in order.
  std::vector<Transfer*> held_;
  /// Grows whenever a thread other than the keeper wants UCX.
  std::atomic<uint64_t> attention_ = 0;
  /// Until a transfer ends.
  bool has_sleeper_ = false;
  bool is_keeper_on_descriptor_ = false;
};

void UcxNetwork::introduce(std::vector<std::string> addresses) {
  const std::lock_guard lock(mutex_);
  if (state_ != State::Open) return;
  wake_keeper();
  endpoints_.introduce(std::move(addresses));
}

void UcxNetwork::post(Transfer& transfer) {
  ++attention_;
  const std::lock_guard lock(mutex_);
  if (state_ != State::Open) return transfer.end(kInterrupted);
  wake_keeper();
  pending_[&transfer] = {this, &transfer};
  start(transfer);
}

void UcxNetwork::start(Transfer& transfer) {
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

ucs_status_ptr_t UcxNetwork::start_send(Pending& pending, const Endpoints::Peer& peer) {
  const Transfer& transfer = *pending.transfer;
  const Transfer::Label& label = transfer.label;
  const ucp_request_param_t options{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.send =
                 [](void* request, ucs_status_t status, void* data) {
                   const Pending& sent = *static_cast<Pending*>(data);
                   sent.network->end(*sent.transfer, status);
                   ucp_request_free(request);
                 }},
      .user_data = &pending};
  const bool awaits_receive = label.lane == Lane::Partial || label.lane == Lane::Payload;
  return (awaits_receive ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
      peer.endpoint, transfer.bytes.data(), transfer.bytes.size(), peer.tags ^ label.tag(),
      &options);
}

ucs_status_ptr_t UcxNetwork::start_receive(Pending& pending) {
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
                   received.network->end(*received.transfer, status);
                   ucp_request_free(request);
                 }},
      .user_data = &pending};
  return ucp_tag_recv_nbx(worker_->get(), transfer.bytes.data(), transfer.bytes.size(),
                          endpoints_.tags_from(label.peer) ^ label.tag(),
                          label.peer == kAnyone ? kLabelBits : ~ucp_tag_t{0}, &options);
}

void UcxNetwork::end(Transfer& transfer, ucs_status_t status) {
  pending_.erase(&transfer);
  transfer.end(status == UCS_OK ? "" : ucs_status_string(status));
  has_sleeper_ = false;
  doorbell().ring();
}

bool UcxNetwork::advance() {
  if (ucp_worker_progress(worker_->get()) == 0) return false;
  endpoints_.answer_greetings();
  start_held();
  return true;
}

void UcxNetwork::start_held() {
  for (Transfer* transfer : std::exchange(held_, {})) start(*transfer);
}

bool UcxNetwork::progress() {
  ++attention_;
  const std::lock_guard lock(mutex_);
  if (state_ != State::Open || !advance()) return false;
  wake_keeper();
  return true;
}

void UcxNetwork::before_sleep() {
  const std::lock_guard lock(mutex_);
  has_sleeper_ = true;
  news_.notify_all();
}

void UcxNetwork::wake_keeper() {
  if (std::exchange(is_keeper_on_descriptor_, false)) ucp_worker_signal(worker_->get());
}

void UcxNetwork::keep() {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = attention_; state_ == State::Open;) {
    if (endpoints_.retry_if_due()) start_held();
    if (!has_sleeper_ && std::exchange(seen, attention_) != attention_) {
      news_.wait_for(lock, kNap);
    } else if (!advance() && ucp_worker_arm(worker_->get()) == UCS_OK) {
      pollfd watched{.fd = worker_->descriptor(), .events = POLLIN};
      const int limit = endpoints_.awaits_retry() ? Endpoints::kBetweenRetries.count() : -1;
      is_keeper_on_descriptor_ = true;
      lock.unlock();
      poll(&watched, 1, limit);
      lock.lock();
      is_keeper_on_descriptor_ = false;
    }
  }
  shut_down();
  state_ = State::Closed;
  news_.notify_all();
}

void UcxNetwork::shut_down() {
  const auto finish = [&](void* request) {
    if (!UCS_PTR_IS_PTR(request)) return;
    const auto limit = std::chrono::steady_clock::now() + kLongestFlush;
    while (ucp_request_check_status(request) == UCS_INPROGRESS &&
           std::chrono::steady_clock::now() < limit) {
      if (ucp_worker_progress(worker_->get()) == 0) poll(nullptr, 0, 1);
    }
    ucp_request_free(request);
  };
  const ucp_request_param_t plain{};
  if (state_ == State::Flushing) finish(ucp_worker_flush_nbx(worker_->get(), &plain));
  const ucp_request_param_t by_force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
  for (const auto& [rank, peer] : endpoints_.peers()) {
    if (peer.endpoint != nullptr) finish(ucp_ep_close_nbx(peer.endpoint, &by_force));
  }
  for (Transfer* transfer : held_) end(*transfer, UCS_ERR_CANCELED);
  for (const auto& [transfer, pending] : std::unordered_map(pending_)) {
    if (pending_.contains(transfer)) ucp_request_cancel(worker_->get(), pending.request);
  }
  // A receive that is half done cannot be cancelled, but goes with its worker.
  worker_.reset();
  while (!pending_.empty()) end(*pending_.begin()->first, UCS_ERR_CANCELED);
}

void UcxNetwork::stop(State manner) {
  std::unique_lock lock(mutex_);
  if (state_ == State::Open) {
    state_ = manner;
    wake_keeper();
    news_.notify_all();
  }
  news_.wait(lock, [&] { return state_ == State::Closed; });
}

std::unique_ptr<UcxPort> open(const UcxSettings& settings) {
  return std::make_unique<UcxNetwork>(settings);
}

}  // namespace
}  // namespace dist_c10d

extern "C" [[gnu::visibility("default")]] const dist_c10d::UcxPlugin dist_c10d_ucx_plugin{
    dist_c10d::open, dist_c10d::describe_settings};
