#pragma once

#include <ucp/api/ucp.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace dist_c10d {

// A tag is the sender's rank above a transfer's own tag.
inline constexpr int kSenderShift = 32;
inline constexpr ucp_tag_t kLabelBits = (ucp_tag_t{1} << kSenderShift) - 1;

inline ucp_tag_t tag_from(int sender, ucp_tag_t label) {
  return static_cast<ucp_tag_t>(sender) << kSenderShift | label;
}
inline int sender_of(const ucp_tag_recv_info_t& info) {
  return static_cast<int>(info.sender_tag >> kSenderShift);
}

/// A worker's connections to its peers, each made when one of its ends first needs it.
///
/// The two ends greet each other before anything else passes. UCX would otherwise make the
/// receiver's endpoint by itself, and version 1.13 ends the process if such an endpoint is cut off
/// while it connects, or while a large message comes in.
class Endpoints {
 public:
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    /// `UCS_INPROGRESS` until it has greeted us, or the connection has failed.
    ucs_status_t status = UCS_INPROGRESS;
  };

  Endpoints(ucp_worker_h worker, int rank) : worker_(worker), rank_(rank) {}

  /// Takes the workers' addresses, by rank. Greetings wait for this.
  void introduce(std::vector<std::string> addresses);
  /// Greets it, the first time.
  const Peer& reach(int peer);
  /// Call it whenever the worker has made progress.
  void answer_greetings();

  const std::unordered_map<int, Peer>& peers() const { return peers_; }

 private:
  ucp_worker_h worker_;
  int rank_;
  std::vector<std::string> addresses_;
  std::unordered_map<int, Peer> peers_;
};

}  // namespace dist_c10d
