// NCCL compares nothing: calls that differ may finish, with garbage, and so does a kernel whose
// peer was aborted. So members tell each other on the CPU what they launched, and how it ended.
#pragma once

#include <deque>
#include <map>

#include "backend/backend.h"
#include "base/member.h"
#include "base/mutex.h"

namespace dist_c10d {

/// What members tell each other of their launches.
struct LaunchFrame {
  enum class Type : uint8_t {
    Report,       ///< To the parent: more `sums`, and how many calls the subtree has `finished`.
    Verdict,      ///< To a child: how many are `agreed`, `finished` by all, and `heard` of.
    Description,  ///< To the root: the disputed call, as `text`.
    Mismatch,  ///< To a sender: the error's `text`, since a receiver that is leaving tells nobody.
    AreYouReplaying,
    Replaying,
  };

  Type type = Type::Report;
  /// It concerns the messages between its two ends, and not the collectives.
  bool of_messages = false;
  std::vector<uint64_t> sums;
  int64_t agreed = 0;
  int64_t finished = 0;
  int64_t heard = 0;
  /// The call after those agreed differs.
  bool is_disputed = false;
  std::string text;

  bool operator==(const LaunchFrame&) const = default;
  static void fields(auto& self, auto& visit) {
    visit(self.type, self.of_messages, self.sums, self.agreed, self.finished, self.heard,
          self.is_disputed, self.text);
  }
};

/// Confirms a launch once all of its members have made the same call, and their GPUs have finished
/// it with nobody aborted.
///
/// The collectives are one sequence, whose members form a tree. The messages from one member to
/// another are one too, with the receiver as the root. Each member has a number for each call, and
/// these cancel if all agree. Sums go up the tree, and verdicts come down.
///
/// It keeps no time and never blocks. Any thread may call it.
class LaunchLedger {
 public:
  using Send = std::function<void(int peer, const LaunchFrame&)>;

  /// How many collectives there have been or, with a peer, how many messages each way.
  struct Position {
    int peer = GpuBackend::kEveryone;
    int64_t calls = 0;
    int64_t receives = 0;
  };

  /// `parents` is by group rank, with -1 for rank 0. Without any, every launch is confirmed.
  LaunchLedger(Members members, int rank, const std::vector<int>& parents);
  /// Comes before any other call.
  void start(Send send) { send_ = std::move(send); }

  // A launch pays only for these, which copy what they are given.
  void note(const Collective& call);
  void note(const Message& message);
  Position position(int peer);

  /// The GPU has got this far, and the group had not failed by then.
  void note_finished(const Position& position);
  /// Tells the others what is new.
  void advance();
  /// Throws `Mismatch` or `WrongShard` once it is known who called what.
  void receive(int peer, const LaunchFrame& frame);

  bool is_agreed(const Position& position) { return all_reach(position, &LaunchFrame::agreed); }
  bool is_confirmed(const Position& position) {
    return all_reach(position, &LaunchFrame::finished);
  }
  /// Whether this member's messages agree with those that their other ends had launched when they
  /// heard of them. A barrier waits for that.
  bool have_messages_agreed();

 private:
  struct Child {
    std::deque<uint64_t> sums;
    int64_t finished = 0;
  };

  struct Sequence {
    /// The other end of its messages, or `kEveryone`.
    int peer = GpuBackend::kEveryone;
    /// -1 at the root.
    int parent = -1;
    std::map<int, Child> children;

    /// The calls from the first that is not agreed. A message is a collective of one block.
    std::deque<CollectiveCopy> calls;
    int64_t summed = 0;
    int64_t finished = 0;
    int64_t reported_finished = 0;
    LaunchFrame verdict{LaunchFrame::Type::Verdict};
    LaunchFrame verdict_told = verdict;
    /// Of the disputed call, by group rank. Only the root has more than its own.
    std::map<int, std::string> descriptions;

    bool is_root() const { return parent < 0; }
    bool is_of_messages() const { return peer != GpuBackend::kEveryone; }
    int64_t noted() const { return verdict.agreed + std::ssize(calls); }
    void agree_up_to(int64_t count);
  };

  Sequence& sequence(int peer, bool is_incoming) REQUIRES(mutex_);
  bool all_reach(const Position& position, int64_t LaunchFrame::* count);
  uint64_t number_for(const Sequence& sequence, const Collective& call) const;
  std::string describe(const Sequence& sequence, const Collective& call) const;
  std::vector<uint64_t> take_sums(Sequence& sequence) REQUIRES(mutex_);
  void advance(Sequence& sequence) REQUIRES(mutex_);
  bool advance_messages() REQUIRES(mutex_);
  void tell(const Sequence& sequence, int peer, LaunchFrame frame) const;
  void throw_if_described(const Sequence& sequence) const;

  const Members members_;
  const int rank_;
  const bool is_on_;
  Send send_;

  /// Held while sending.
  Mutex mutex_;
  Sequence collectives_ GUARDED_BY(mutex_);
  /// By peer, and by whether they come from it.
  std::map<std::pair<int, bool>, Sequence> messages_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
