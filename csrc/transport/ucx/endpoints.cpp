#include "transport/ucx/endpoints.h"

#include <utility>

namespace dist_c10d {
namespace {

/// No transfer has this tag.
constexpr ucp_tag_t kGreeting = kLabelBits;
constexpr ucp_request_param_t kPlain{};

/// UCX carries on with a request that has been freed.
void forget(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

}  // namespace

void Endpoints::introduce(std::vector<std::string> addresses) {
  addresses_ = std::move(addresses);
  answer_greetings();
}

const Endpoints::Peer& Endpoints::reach(int peer) {
  const auto [place, is_new] = peers_.try_emplace(peer);
  Peer& reached = place->second;
  if (!is_new) return reached;
  const auto note_failure = [](void* failed, ucp_ep_h, ucs_status_t status) {
    static_cast<Peer*>(failed)->status = status;
  };
  // In this mode a peer's death fails the sends to it, and not the process.
  const ucp_ep_params_t to{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(addresses_.at(peer).data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {.cb = note_failure, .arg = &reached}};
  if (const ucs_status_t status = ucp_ep_create(worker_, &to, &reached.endpoint)) {
    return reached = {.status = status};
  }
  forget(ucp_tag_send_nbx(reached.endpoint, nullptr, 0, tag_from(rank_, kGreeting), &kPlain));
  return reached;
}

void Endpoints::answer_greetings() {
  if (addresses_.empty()) return;
  ucp_tag_recv_info_t info{};
  while (auto* greeting = ucp_tag_probe_nb(worker_, kGreeting, kLabelBits, /*remove=*/1, &info)) {
    forget(ucp_tag_msg_recv_nbx(worker_, nullptr, 0, greeting, &kPlain));
    const int peer = sender_of(info);
    if (reach(peer).status == UCS_INPROGRESS) peers_[peer].status = UCS_OK;
  }
}

}  // namespace dist_c10d
