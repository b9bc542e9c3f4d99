#include <ATen/Parallel.h>

#include "base/process.h"
#include "dist_c10d/setup.h"
#include "serving/child.h"
#include "serving/serving_rank.h"
#include "store/tcp.h"

namespace dist_c10d {
namespace {

int count_local_ranks(const ShardedOptions& options, bool has_address, int size) {
  if (!has_address) {
    if (options.local_ranks == -1 || options.local_ranks == size) return size;
    throw InvalidArgument("ranks on other hosts need an address at which to meet this one");
  }
  const std::string text = options.local_ranks != -1
                               ? std::to_string(options.local_ranks)
                               : environment("DIST_C10D_LOCAL_RANKS").value_or("1");
  const auto count = parse_integer(text);
  if (count >= 1 && count <= size) return static_cast<int>(*count);
  throw InvalidArgument("from 1 to ", size, " of the ranks can be local, not ", quote(text));
}

/// Ranks move in step, so one that took every core would only hold up the others.
int take_share_of_threads(int local_ranks) {
  static const int all = at::get_num_threads();
  const int share = environment("OMP_NUM_THREADS") ? all : std::max(all / local_ranks, 1);
  if (share < at::get_num_threads()) at::set_num_threads(share);
  return share;
}

}  // namespace

class ShardedModel::Leader {
 public:
  Leader(const Manifest& manifest, const ShardedOptions& options, const std::optional<InitUrl>& url)
      : manifest_(manifest),
        timeout_(resolve_timeout(options.timeout, kStandardTimeout)),
        local_ranks_(count_local_ranks(options, url.has_value(), manifest.size())),
        threads_(take_share_of_threads(local_ranks_)) {
    const Endpoint wanted{.host = url ? url->host : "127.0.0.1",
                          .port = url ? url->port : 0,
                          .served_here = true,
                          .serves_other_hosts = url && names_outward_interface()};
    const Store store = open_tcp(wanted, Deadline(timeout_));
    const Endpoint& server = *store.connection().endpoint();
    const bool is_ipv6 = server.host.find(':') != std::string::npos;
    address_ = concat(is_ipv6 ? "[" + server.host + "]" : server.host, ":", server.port);
    const MutexLock lock(turn_);
    rank_.emplace(manifest, 0, store, timeout_, [this] {
      turn_.assume_held();
      check_children();
    });
    in_set([&]() REQUIRES(turn_) { join(); });
    interface_ = rank_->interface();
  }
  ~Leader() { close(); }

  c10::IValue give(Order order) {
    if (fork_generation() != generation_)
      throw GroupNotFound("this process was forked, and the shard set is its parent's");
    const PackedOrder packed(order);
    const bool is_reset = order.kind == Order::Kind::Reset;
    const MutexLock lock(turn_);
    if (!rank_) throw InvalidArgument("the shard set has been closed");
    if (loss_ && !is_reset)
      throw_error(loss_->kind,
                  "the shard set has lost its state, so call reset(): " + loss_->detail);
    c10::IValue result;
    ServingRank::Outcome outcome;
    in_set([&]() REQUIRES(turn_) {
      if (!rank_->has_joined()) join();
      packed.send(rank_->control());
      outcome = rank_->obey(std::move(order), result);
    });
    if (is_reset) loss_.reset();
    if (!outcome.error) [[likely]]
      return result;
    if (is_reset || !outcome.is_unanimous) note_loss(outcome.error);
    std::rethrow_exception(outcome.error);
  }

  void close() {
    if (fork_generation() != generation_) return;
    const MutexLock lock(turn_);
    // The threads that a goodbye needs may have stopped. The followers see their input close.
    if (is_exiting()) return children_.clear();
    try {
      if (rank_ && rank_->has_joined()) {
        in_set([&]() REQUIRES(turn_) {
          PackedOrder({Order::Kind::Stop}).send(rank_->control(), timing::kTimeToStop);
          destroy_process_group();
        });
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): the set ends either way.
    }
    children_.clear();
    rank_.reset();
  }

  const Manifest& manifest() const { return manifest_; }
  const ModelInterface& interface() const { return interface_; }

 private:
  /// If the steps throw, it leaves the groups, and ends the followers that are to blame.
  void in_set(c10::function_ref<void()> steps) REQUIRES(turn_) {
    rank_->run_as_current([&]() REQUIRES(turn_) {
      try {
        steps();
      } catch (...) {
        const Cause cause = note_loss(std::current_exception());
        for (const int rank : rank_->leave(cause.detail)) children_.erase(rank);
        throw;
      }
    });
  }

  Cause note_loss(const std::exception_ptr& error) REQUIRES(turn_) {
    Cause cause{ErrorKind::Aborted, "a call was interrupted"};
    try {
      std::rethrow_exception(error);
    } catch (const Error& ours) {
      cause = {ours.kind(), ours.detail()};
    } catch (const std::exception& other) {
      cause.detail = message_of(other);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
    if (manifest_.has_state && !loss_) loss_ = cause;
    return cause;
  }

  void join() REQUIRES(turn_) {
    const auto program = library_folder() / "../bin/dist-c10d-follow";
    for (int rank = 1; rank < local_ranks_; ++rank) {
      if (children_.contains(rank) && children_.at(rank).ending()) children_.erase(rank);
      children_.try_emplace(
          rank,
          std::vector<std::string>{program, "--as-child", concat(timeout_.count()), "--rank",
                                   concat(rank), "--leader", address_, manifest_.folder},
          std::vector{concat("OMP_NUM_THREADS=", threads_)});
    }
    if (const auto error = rank_->join().error) std::rethrow_exception(error);
  }

  /// One that dies before it has joined is known to no group.
  void check_children() REQUIRES(turn_) {
    for (auto& [rank, child] : children_) {
      if (const auto& ending = child.ending())
        throw PeerLost(Member{rank, child.pid(), host_name()}.name(), " ", *ending);
    }
  }

  const Manifest manifest_;
  const Duration timeout_;
  const int local_ranks_;
  const int threads_;
  const unsigned generation_ = fork_generation();
  // Constant once it is constructed.
  std::string address_;
  ModelInterface interface_;

  Mutex turn_;
  /// Until it is closed.
  std::optional<ServingRank> rank_ GUARDED_BY(turn_);
  std::map<int, Child> children_ GUARDED_BY(turn_);
  /// Why the ranks' states may no longer belong together.
  std::optional<Cause> loss_ GUARDED_BY(turn_);
};

ShardedModel load_sharded(const std::string& folder, const ShardedOptions& options) {
  ShardedModel model;
  model.leader_ = make_shared_unless_forked<ShardedModel::Leader>(Manifest::read(folder), options,
                                                                  leader_address(options));
  return model;
}

c10::IValue ShardedModel::run_method(const std::string& name, std::vector<c10::IValue> arguments,
                                     const Keywords& keywords) const {
  const ModelInterface& model = interface();
  if (const auto method = model.methods.find(name); method != model.methods.end()) {
    method->second.checkAndNormalizeInputs(arguments, keywords);
  } else if (name != "forward" || model.call_spec.empty()) {
    throw InvalidArgument("the shard set has no method ", quote(name));
  } else if (!keywords.empty() || !std::ranges::all_of(arguments, &c10::IValue::isTensor)) {
    throw InvalidArgument("a set of packages takes its tensors in order, and nothing else");
  }
  return leader_->give({Order::Kind::Run, name, std::move(arguments)});
}

void ShardedModel::reset() const { leader_->give({Order::Kind::Reset}); }
void ShardedModel::close() const { leader_->close(); }
int ShardedModel::size() const { return leader_->manifest().size(); }
bool ShardedModel::has_state() const { return leader_->manifest().has_state; }
const ModelInterface& ShardedModel::interface() const { return leader_->interface(); }

}  // namespace dist_c10d
