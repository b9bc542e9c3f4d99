#include "transport/network/ucx/endpoints.h"

#include <utility>

namespace dist_c10d {
namespace {

/// Set in the labels of greetings and answers, and in no transfer's.
constexpr ucp_tag_t kHandshakeBit = ucp_tag_t{1} << (kSenderShift - 1);

/// UCX carries on with a request that has been freed.
void forget(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

bool may_be_outage(ucs_status_t status) {
  return status == UCS_ERR_UNREACHABLE || status == UCS_ERR_ENDPOINT_TIMEOUT ||
         status == UCS_ERR_TIMED_OUT || status == UCS_ERR_NOT_CONNECTED ||
         status == UCS_ERR_CONNECTION_RESET;
}

}  // namespace

Endpoints::Endpoints(ucp_worker_h worker, const UcxSettings& settings)
    : worker_(worker),
      rank_(settings.rank),
      secret_bits_(settings.secret_bits),
      own_labels_(label(Purpose::Transfer, kAnyPeer, rank_)) {}

ucp_tag_t Endpoints::label(Purpose purpose, int from, int to) const {
  const ucp_tag_t bits = secret_bits_(static_cast<int>(purpose), from, to) & (kHandshakeBit - 1);
  return purpose == Purpose::Transfer ? bits : bits | kHandshakeBit;
}

void Endpoints::say(Purpose purpose, const Peer& peer) const {
  if (peer.endpoint == nullptr || UCS_STATUS_IS_ERR(peer.status) || peer.setback != UCS_OK) return;
  const ucp_tag_t tag = tag_from(rank_, label(purpose, rank_, peer.rank));
  forget(ucp_tag_send_nbx(peer.endpoint, nullptr, 0, tag, &kPlain));
}

void Endpoints::introduce(std::vector<std::string> addresses) {
  addresses_ = std::move(addresses);
  answer_greetings();
}

const Endpoints::Peer& Endpoints::reach(int rank) {
  const auto [place, is_new] = peers_.try_emplace(rank);
  Peer& peer = place->second;
  if (!is_new) return peer;
  peer = {.tags = tag_from(rank_, label(Purpose::Transfer, kAnyPeer, rank)),
          .owner = this,
          .rank = rank,
          .first_tried = std::chrono::steady_clock::now()};
  connect(peer);
  return peer;
}

void Endpoints::connect(Peer& peer) {
  const auto on_failure = [](void* failed, ucp_ep_h, ucs_status_t status) {
    Peer& lost = *static_cast<Peer*>(failed);
    lost.owner->note_failure(lost, status);
  };
  // In this mode a peer's death fails the sends to it, and not the process.
  const ucp_ep_params_t to{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(addresses_.at(peer.rank).data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {.cb = on_failure, .arg = &peer}};
  if (const ucs_status_t status = ucp_ep_create(worker_, &to, &peer.endpoint)) {
    peer.endpoint = nullptr;
    return note_failure(peer, status);
  }
  say(Purpose::Greeting, peer);
  if (peer.has_greeted) say(Purpose::Answer, peer);
}

void Endpoints::note_failure(Peer& peer, ucs_status_t status) {
  if (peer.status == UCS_INPROGRESS && may_be_outage(status) && is_worth_retrying(peer)) {
    peer.setback = status;
    if (!next_retry_) next_retry_ = std::chrono::steady_clock::now() + timing::kBetweenUcxRetries;
  } else {
    peer.status = status;
  }
}

bool Endpoints::is_worth_retrying(const Peer& peer) const {
  return patience_.has_left && !patience_.has_left(peer.rank) &&
         std::chrono::steady_clock::now() < peer.first_tried + patience_.limit;
}

bool Endpoints::retry_if_due() {
  if (!next_retry_ || std::chrono::steady_clock::now() < *next_retry_) return false;
  next_retry_.reset();
  for (auto& [rank, peer] : peers_) {
    const ucs_status_t setback = std::exchange(peer.setback, UCS_OK);
    if (setback == UCS_OK) continue;
    if (peer.endpoint != nullptr)
      forget(ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &kByForce));
    if (is_worth_retrying(peer)) {
      connect(peer);
    } else {
      peer.status = setback;
    }
  }
  return true;
}

void Endpoints::answer_greetings() {
  if (addresses_.empty()) return;
  ucp_tag_recv_info_t info{};
  while (auto* message =
             ucp_tag_probe_nb(worker_, kHandshakeBit, kHandshakeBit, /*remove=*/1, &info)) {
    forget(ucp_tag_msg_recv_nbx(worker_, nullptr, 0, message, &kPlain));
    const int rank = sender_of(info);
    const auto is = [&](Purpose purpose) {
      return (info.sender_tag & kLabelBits) == label(purpose, rank, rank_);
    };
    const bool is_greeting = is(Purpose::Greeting);
    if (rank >= std::ssize(addresses_) || !(is_greeting || is(Purpose::Answer))) continue;
    reach(rank);
    Peer& peer = peers_.at(rank);
    if (is_greeting) {
      peer.has_greeted = true;
      say(Purpose::Answer, peer);
    } else if (peer.status == UCS_INPROGRESS && peer.setback == UCS_OK) {
      peer.status = UCS_OK;
    }
  }
}

}  // namespace dist_c10d
