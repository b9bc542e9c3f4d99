// Every interval and time limit that the library chooses by itself, with its reason.
#pragma once

#include <chrono>

namespace dist_c10d {

/// The timeout of a group or a store that was given none, as in torch.distributed over NCCL.
inline constexpr std::chrono::minutes kStandardTimeout{10};
/// Stands for "no limit" wherever a number is needed, and overflows no clock.
inline constexpr std::chrono::hours kLongestTimeout{24 * 365 * 10};
/// The longest that a wait goes without looking for Ctrl-C, or for another reason to end.
inline constexpr std::chrono::milliseconds kWaitSlice{20};

namespace timing {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Waits and threads.

/// A poll's first pause: about what the kernel takes to put a thread to sleep and wake it.
inline constexpr microseconds kShortestPoll{50};
/// A thread that waits for a `QuickMutex` looks again this often, in case its waking was missed.
inline constexpr milliseconds kMissedUnlock{1};
/// Waits read the clock much more often, so in a longer gap the process was suspended.
inline constexpr milliseconds kLongestClockGap{250};
/// An idle thread stays for the next task: requests to a store come in bursts.
inline constexpr milliseconds kIdleThreadLifetime{500};
/// When no thread can be started: a task's result is often seen just before its thread is idle.
inline constexpr milliseconds kTimeToComeFree{50};

// The progress engine.

/// A wait spins, then offers its core to others, and only then sleeps. Waking a sleeper takes tens
/// of microseconds, which a model that is a little out of step would pay on every call.
inline constexpr microseconds kSpinTime{30};
inline constexpr milliseconds kYieldTime{2};
/// A sleeper wakes this often to look for Ctrl-C.
inline constexpr milliseconds kSleepSlice{50};
/// Waking the helper thread would cost more than a small call does, so it looks in by itself.
inline constexpr milliseconds kHelperNap{1};
/// A callback that takes this long may be waiting for a later future. Each further thread takes
/// that much longer to start, so that callbacks which are merely slow get only a few.
inline constexpr milliseconds kCallbackStall{10};
/// A stalled callback may be waiting for the very thread that is held back for it.
inline constexpr milliseconds kLongestWaitForCallbacks{1000};

// GPUs.

/// A CUDA event tells nobody when it is reached, so a thread asks.
inline constexpr milliseconds kLaunchPollInterval{2};
/// A launch that takes longer is waiting for a peer, and only an abort will end it.
inline constexpr milliseconds kTimeToLaunch{50};
/// NCCL's abort and shutdown can block for ever. Below `kTimeToStop`, which includes it.
inline constexpr milliseconds kTimeToEndCommunicators{1500};

// Networks.

/// Every message would wake UCX's own thread, so it naps for as long as other threads call UCX.
inline constexpr milliseconds kUcxNap{1};
/// For last words that have been sent, but that a busy peer has had no room for.
inline constexpr milliseconds kLongestFlush{1000};
/// UCX may accept an address that it cannot reach. The trial leaves time to fall back to Gloo.
inline constexpr milliseconds kLongestUcxTrial{5000};
/// During an outage UCX refuses to connect at once, so the attempts need a pause.
inline constexpr milliseconds kBetweenUcxRetries{200};
/// For Gloo's peers to prove who they are, in the first attempt. Each later one waits this much
/// longer.
inline constexpr milliseconds kTimeToProve{2000};
/// The kernel's keep-alive probes are whole seconds apart, and it must have missed one.
inline constexpr milliseconds kShortestSilence{2000};

// Stores.

/// A container's name may begin to resolve, or move to a new address, after its clients start.
inline constexpr milliseconds kBetweenLookups{500};
/// A name that takes longer to resolve is more likely to be misspelt than to be starting.
inline constexpr milliseconds kLookupsBeforeWarning{10'000};
/// An address that drops packets must not keep a client from trying the host's others.
inline constexpr milliseconds kLongestConnectAttempt{3000};
/// A wait that has run out still asks the store what is missing, and a member that gives up still
/// says why. Rank 0 may take the store with it that much sooner, so the others read ahead by this.
inline constexpr milliseconds kLastStoreRequest{500};
/// A group that has just been destroyed keeps its store until its last thread has let go of it.
inline constexpr milliseconds kTimeToFreePort{500};
/// A stopped process may hold the lock of a store's file, which must not keep others from leaving.
inline constexpr milliseconds kTimeToLeaveFile{1000};
/// The store goes with the process that serves it, while others may be about to create a subgroup.
inline constexpr milliseconds kStoreLinger{2000};
/// The same for a last value, which the others poll for: several of their longest pauses.
inline constexpr milliseconds kTimeToReadStore{100};

// Creating a group.

/// A network file system can hang, which must not stop a job on one host.
inline constexpr milliseconds kTimeToReadKeyFile{5000};
/// Rank 0 posts its invitation again after one to three of these. If it were always as long, one of
/// two jobs on a store could always come just after the other.
inline constexpr milliseconds kInvitationBeat{150};
/// Ample time for a process's own rank 0 to post over somebody else's invitation.
inline constexpr milliseconds kGraceForOwnInvitation{2000};
/// Once the group is known to be impossible, latecomers have this long to learn why.
inline constexpr milliseconds kObjectionGrace{1000};
/// After so long with no new entry, rank 0 looks for one that is lost.
inline constexpr milliseconds kBetweenAudits{500};
/// Longer than a network takes to acknowledge a packet, or to refuse a connection.
inline constexpr milliseconds kLongestRoundTrip{100};
/// In the last vote, Ctrl-C waits this long, so that it rarely leaves only some with a group.
inline constexpr milliseconds kTimeToVote{150};

// A live group.

/// A process may end without a goodbye the moment its own part of a call is done. The others get
/// this long to finish theirs.
inline constexpr milliseconds kGraceAfterDeath{100};
/// A broken transport is the echo of a death or a failure, whose notice may be just behind it.
inline constexpr milliseconds kWaitForExplanation{800};
/// A member whose monitor takes longer than this to answer is taken to be stopped or cut off.
inline constexpr milliseconds kWaitForPongs{250};
/// A long wait pings four times within its timeout, and at least this often.
inline constexpr milliseconds kLongestBetweenPings{10'000};
/// The monitor checks the deadlines this often. A check visits every pending call, so with very
/// many it comes less often.
inline constexpr milliseconds kShortestTick{10};
inline constexpr milliseconds kLongestTick{100};
/// `dist-c10d status` can afford to wait longer for a slow member than a call that has timed out.
inline constexpr milliseconds kTimeForStatus{1000};
/// A FIFO or a terminal that takes nothing of a trace for so long has no reader.
inline constexpr milliseconds kTimeToReadTrace{5000};
/// A failure may end the process before its trace is written. But the thread that waits for that
/// may be the one that keeps every group's deadlines.
inline constexpr milliseconds kTimeToWriteTrace{50};
/// A member sees a death for itself. Only whom the others blame must be asked of the store.
inline constexpr milliseconds kBetweenLooksAtFailures{200};

// Shard sets.

/// A rank that has raised aborts the model's groups only after this. If all raise, none need be.
inline constexpr milliseconds kTimeToRaiseToo{250};

// Ending a group.

/// Our own backends stop within milliseconds of an interrupt. This bounds the wait for the others.
inline constexpr milliseconds kTimeToStop{2000};
/// A refusal that the other members never match must not hold up this one's leaving.
inline constexpr milliseconds kTimeForRefusals{1000};
/// A program that exits gets a moment for its last sends, but does not wait for a late peer.
inline constexpr milliseconds kPendingWorkAtExit{1000};
/// Threads that are ending finish before static objects go. One that is stuck is left behind.
inline constexpr milliseconds kThreadsAtExit{300};

}  // namespace timing
}  // namespace dist_c10d
