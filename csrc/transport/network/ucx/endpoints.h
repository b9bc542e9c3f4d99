#pragma once

#include <ucp/api/ucp.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/timing.h"
#include "transport/network/ucx/plugin.h"

namespace dist_c10d {

inline constexpr ucp_request_param_t kPlain{};
inline constexpr ucp_request_param_t kByForce{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                              .flags = UCP_EP_CLOSE_FLAG_FORCE};

// A tag is the sender's rank above a label. Anybody can connect to a worker and send it messages,
// so every label is mixed with secret bits, and a stranger's message matches no receive.
inline constexpr int kSenderShift = 48;
inline constexpr ucp_tag_t kLabelBits = (ucp_tag_t{1} << kSenderShift) - 1;

inline ucp_tag_t tag_from(int sender, ucp_tag_t label) {
  return static_cast<ucp_tag_t>(sender) << kSenderShift | label;
}
inline int sender_of(const ucp_tag_recv_info_t& info) {
  return static_cast<int>(info.sender_tag >> kSenderShift);
}

/// A worker's connections to its peers, each made when one of its ends first needs it.
///
/// Nothing else is sent to a peer until it has answered a greeting, and both prove their sender.
/// Each end greets. UCX would otherwise make the receiver's endpoint by itself, and version 1.13
/// ends the process if such an endpoint is cut off while it connects, or while a large message
/// comes in.
class Endpoints {
 public:
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    /// `UCS_INPROGRESS` until it has answered, or the connection has failed for good.
    ucs_status_t status = UCS_INPROGRESS;
    /// Makes the tag for it, when mixed with a transfer's own.
    ucp_tag_t tags = 0;

    Endpoints* owner = nullptr;
    int rank = 0;
    bool has_greeted = false;
    /// What ended the last attempt to connect, if another is to follow.
    ucs_status_t setback = UCS_OK;
    std::chrono::steady_clock::time_point first_tried;
  };

  Endpoints(ucp_worker_h worker, const UcxSettings& settings);
  Endpoints(const Endpoints&) = delete;
  Endpoints& operator=(const Endpoints&) = delete;

  /// Takes the workers' addresses, by rank. Greetings wait for this.
  void introduce(std::vector<std::string> addresses);
  /// Greets it, the first time.
  const Peer& reach(int rank);
  /// Call it whenever the worker has made progress.
  void answer_greetings();

  void outlast_outages(Patience patience) { patience_ = std::move(patience); }
  bool awaits_retry() const { return next_retry_.has_value(); }
  /// Returns whether it was.
  bool retry_if_due();

  /// Makes the tag of what comes from it, when mixed with a transfer's own.
  ucp_tag_t tags_from(int rank) const { return tag_from(rank, own_labels_); }
  const std::unordered_map<int, Peer>& peers() const { return peers_; }

 private:
  enum class Purpose : uint8_t { Transfer, Greeting, Answer };

  ucp_tag_t label(Purpose purpose, int from, int to) const;
  void say(Purpose purpose, const Peer& peer) const;
  void connect(Peer& peer);
  void note_failure(Peer& peer, ucs_status_t status);
  bool is_worth_retrying(const Peer& peer) const;

  ucp_worker_h worker_;
  int rank_;
  SecretBits secret_bits_;
  ucp_tag_t own_labels_;
  std::vector<std::string> addresses_;
  std::unordered_map<int, Peer> peers_;
  Patience patience_;
  std::optional<std::chrono::steady_clock::time_point> next_retry_;
};

}  // namespace dist_c10d
