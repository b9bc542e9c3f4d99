// UCX moves nothing unless some thread calls it. A thread that waits for a call does. When none
// does, a keeper does: it answers peers, and sleeps on the worker's descriptor for whoever sleeps
// on the doorbell.
#include <poll.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "transport/ucx/plugin.h"
#include "transport/ucx/worker.h"

namespace dist_c10d {
namespace {

using namespace std::chrono_literals;

// Every message would wake a keeper on the descriptor, so it naps for as long as others call UCX.
constexpr auto kNap = 1ms;
// For what has been sent, but has yet to leave the process.
constexpr auto kLongestFlush = 1s;
constexpr std::string_view kInterrupted = "interrupted";

// A tag is the sender's rank above the label's own tag.
constexpr int kSenderShift = 32;
constexpr ucp_tag_t kLabelBits = (ucp_tag_t{1} << kSenderShift) - 1;

ucp_tag_t tag_of(int sender, const Transfer::Label& label) {
  return static_cast<ucp_tag_t>(sender) << kSenderShift | label.tag();
}

class UcxNetwork final : public UcxPort {
 public:
  explicit UcxNetwork(const UcxSettings& settings)
      : UcxPort(settings.doorbell),
        rank_(settings.rank),
        worker_(std::make_unique<Worker>(settings.host)),
        address_(worker_->address()) {
    settings.run_in_background([this] { keep(); });
  }
  ~UcxNetwork() override { stop(State::Abandoning); }

  const std::string& address() const override { return address_; }
  void introduce(std::vector<std::string> addresses) override { addresses_ = std::move(addresses); }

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
  ucs_status_ptr_t start_send(Pending& pending);
  ucs_status_ptr_t start_receive(Pending& pending);
  void end(Transfer& transfer, ucs_status_t status);
  void wake_keeper();
  void shut_down();

  void keep();
  void stop(State manner);

  const int rank_;
  std::unique_ptr<Worker> worker_;
  const std::string address_;
  std::vector<std::string> addresses_;

  std::mutex mutex_;
  std::condition_variable news_;
  State state_ = State::Open;
  std::unordered_map<int, ucp_ep_h> endpoints_;
  std::unordered_map<Transfer*, Pending> pending_;
  /// Grows whenever a thread other than the keeper wants UCX.
  std::atomic<uint64_t> attention_ = 0;
  /// Until a transfer ends.
  bool has_sleeper_ = false;
  bool is_keeper_on_descriptor_ = false;
};

void UcxNetwork::post(Transfer& transfer) {
  ++attention_;
  const std::lock_guard lock(mutex_);
  if (state_ != State::Open) return transfer.end(kInterrupted);
  wake_keeper();
  Pending& pending = pending_[&transfer] = {this, &transfer};
  void* const request = transfer.is_send ? start_send(pending) : start_receive(pending);
  if (!pending_.contains(&transfer)) return;  // Its callback has run already.
  if (!UCS_PTR_IS_PTR(request)) return end(transfer, UCS_PTR_STATUS(request));
  pending.request = request;
}

ucs_status_ptr_t UcxNetwork::start_send(Pending& pending) {
  const Transfer& transfer = *pending.transfer;
  const Transfer::Label& label = transfer.label;
  ucp_ep_h& endpoint = endpoints_[label.peer];
  if (endpoint == nullptr) {
    // In this mode a peer's death fails the sends to it, and not the process.
    const ucp_ep_params_t to{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(addresses_[label.peer].data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {.cb = [](void*, ucp_ep_h, ucs_status_t) {}}};
    if (const ucs_status_t status = ucp_ep_create(worker_->get(), &to, &endpoint)) {
      endpoints_.erase(label.peer);
      return UCS_STATUS_PTR(status);
    }
  }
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
      endpoint, transfer.bytes.data(), transfer.bytes.size(), tag_of(rank_, label), &options);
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
                   if (status == UCS_OK) peer = static_cast<int>(info->sender_tag >> kSenderShift);
                   received.network->end(*received.transfer, status);
                   ucp_request_free(request);
                 }},
      .user_data = &pending};
  return ucp_tag_recv_nbx(worker_->get(), transfer.bytes.data(), transfer.bytes.size(),
                          tag_of(label.peer, label),
                          label.peer == kAnyone ? kLabelBits : ~ucp_tag_t{0}, &options);
}

void UcxNetwork::end(Transfer& transfer, ucs_status_t status) {
  pending_.erase(&transfer);
  transfer.end(status == UCS_OK ? "" : ucs_status_string(status));
  has_sleeper_ = false;
  doorbell().ring();
}

bool UcxNetwork::progress() {
  ++attention_;
  const std::lock_guard lock(mutex_);
  if (state_ != State::Open || ucp_worker_progress(worker_->get()) == 0) return false;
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
    if (!has_sleeper_ && std::exchange(seen, attention_) != attention_) {
      news_.wait_for(lock, kNap);
    } else if (ucp_worker_progress(worker_->get()) == 0 &&
               ucp_worker_arm(worker_->get()) == UCS_OK) {
      pollfd watched{.fd = worker_->descriptor(), .events = POLLIN};
      is_keeper_on_descriptor_ = true;
      lock.unlock();
      poll(&watched, 1, -1);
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
  for (const auto& [peer, endpoint] : endpoints_) finish(ucp_ep_close_nbx(endpoint, &by_force));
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

extern "C"
    [[gnu::visibility("default")]] const dist_c10d::UcxPlugin dist_c10d_ucx_plugin{dist_c10d::open};
