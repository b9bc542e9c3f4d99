#include "transport/network/trial.h"

#include <c10/util/ScopeExit.h>

#include <map>

namespace dist_c10d {

std::string run_trial(NetworkTransport& network, const Bootstrap& bootstrap, Lane lane,
                      const std::vector<std::pair<int, int>>& pairs, const Deadline& limit) {
  struct Proofs {
    std::string sent;
    std::string heard = std::string(Key::kBytes, '\0');
    Transfer send;
    Transfer receive;
  };
  const Roster& roster = bootstrap.roster();
  const int rank = bootstrap.rank();
  std::map<int, Proofs> proofs;
  auto give_up = c10::make_scope_exit([&] { network.stop(Stop::Abandon); });
  for (const auto& [from, to] : pairs) {
    if (from == rank) continue;
    auto& [sent, heard, send, receive] = proofs[from];
    sent = roster.secret.sign("trial", rank, to);
    network.post_transfer(
        receive.receiving({from, lane}, std::as_writable_bytes(std::span(heard))));
    network.post_transfer(send.sending({to, lane}, std::as_bytes(std::span(sent))));
  }
  for (const auto& [from, own] : proofs) {
    const std::string trial = "a trial exchange with " + roster.entries[from].member.name();
    try {
      if (!limit.poll_until([&] { return own.send.test() && own.receive.test(); }))
        return trial + " did not end within " + describe(limit.timeout());
    } catch (const Disconnected& lost) {
      return trial + " failed: " + lost.what();
    }
    if (!roster.secret.has_signed(own.heard, "trial", from, rank))
      return trial + " brought no proof";
  }
  give_up.release();
  return "";
}

}  // namespace dist_c10d
