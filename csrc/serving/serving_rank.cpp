#include "serving/serving_rank.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "base/process.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/package.h"
#include "dist_c10d/setup.h"
#include "membership/recovery.h"

namespace dist_c10d {
namespace {

embedding::Shard (*load_script)(const std::string&, std::optional<c10::Device>) = nullptr;

/// A program that names nothing in libdist_c10d.so may not have it.
auto script_loader() {
  const auto library = library_folder() / "libdist_c10d.so";
  if (load_script == nullptr && dlopen(library.c_str(), RTLD_NOW) == nullptr)
    throw Unavailable("the shards are TorchScript, which needs ", dlerror());
  return load_script;
}

embedding::Shard load_compiled(const std::string& path, std::optional<c10::Device> gpu) {
  const Package package =
      load_package(path, {.device_index = gpu ? gpu->index() : c10::DeviceIndex{-1}});
  const auto run = [package](const std::string& /*forward*/,
                             const std::vector<c10::IValue>& inputs) {
    const Tensors outputs =
        package.run(c10::fmap(inputs, [](const auto& x) { return x.toTensor(); }));
    if (outputs.size() == 1) return c10::IValue(outputs[0]);
    return c10::IValue(
        c10::ivalue::Tuple::create(std::vector<c10::IValue>(outputs.begin(), outputs.end())));
  };
  return {{.metadata = package.metadata(), .call_spec = package.loader().get_call_spec()}, run};
}

/// Each member votes on these, and all get the least of each.
enum Vote : uint8_t {
  /// Its rank if it raised; more if that was only another's abort; most if it did not raise.
  Culprit,
  RaisedByItself,
  HasSoundGroups,
  VoteCount,
};

Cause cause_of(const std::exception& error, const std::string& rank) {
  const std::string text = message_of(error);
  const auto ours = find_error_in(text);
  return ours ? Cause{ours->kind(), rank + ": " + ours->detail()}
              : Cause{ErrorKind::Aborted, rank + " raised: " + text};
}

Cause share_cause(const Cause& own, int from, const ProcessGroup& group) {
  std::string bytes = encode(own);
  const at::Tensor shared =
      share(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte), from, {.group = group});
  return decode<Cause>({static_cast<const char*>(shared.const_data_ptr()), shared.nbytes()});
}

}  // namespace

void embedding::set_script_loader(Shard (*load)(const std::string&, std::optional<c10::Device>)) {
  load_script = load;
}

std::optional<InitUrl> leader_address(const ShardedOptions& options) {
  const std::string given(trim(options.address));
  const auto address = given.empty() ? environment("DIST_C10D_LEADER") : given;
  if (!address) return std::nullopt;
  return InitUrl::parse(address->starts_with("tcp://") ? *address : "tcp://" + *address,
                        "leader address");
}

ServingRank::ServingRank(Manifest manifest, int rank, Store store, Duration timeout,
                         std::function<void()> check_wait)
    : manifest_(std::move(manifest)),
      rank_(rank),
      store_(std::move(store)),
      timeout_(timeout),
      frontend_(std::make_shared<Frontend>(std::move(check_wait))),
      control_("shard set", rank, manifest_.size(), manifest_.id),
      votes_([] {
        const c10::InferenceMode usable_in_any_mode(false);
        return at::empty({VoteCount}, at::kLong);
      }()) {}

ServingRank::Outcome ServingRank::join() {
  init_process_group(
      {.timeout = timeout_, .world_size = manifest_.size(), .rank = rank_, .store = store_});
  create_groups({control_});
  barrier({.group = control_});
  create_groups(manifest_.shards[rank_].groups);
  if (manifest_.is_for_gpus && !gpu_)
    gpu_.emplace(at::kCUDA, static_cast<c10::DeviceIndex>(world_info().local_rank));
  has_joined_ = true;
  return agree_on([&] {
    if (!run_) load();
  });
}

void ServingRank::load() {
  run_ = nullptr;  // There may be no room for two.
  const std::filesystem::path& file = manifest_.shards[rank_].file;
  const auto load_file = file.extension() == ".pt2" ? load_compiled : script_loader();
  embedding::Shard shard = load_file(file, gpu_);
  run_ = std::move(shard.run);
  if (std::exchange(has_interface_, true)) return;
  interface_ = std::move(shard.interface);
  interface_.metadata.insert(manifest_.metadata.begin(), manifest_.metadata.end());
}

ServingRank::Outcome ServingRank::obey(Order order, c10::IValue& result) {
  return agree_on([&] {
    if (order.kind == Order::Kind::Reset) return load();
    if (!run_) load();
    const c10::NoGradGuard no_gradients;
    const c10::OptionalDeviceGuard on_own_gpu(gpu_);
    result = run_(order.method, std::move(order.arguments));
  });
}

ServingRank::Outcome ServingRank::agree_on(c10::function_ref<void()> step) {
  std::exception_ptr error;
  Cause cause;
  try {
    step();
  } catch (const std::exception& raised) {
    error = std::current_exception();
    cause = cause_of(raised, frontend_->get(control_)->watch().self().name());
  }
  const int size = manifest_.size();
  const bool is_echo = error && has_a_group_failed();
  auto* votes = votes_.mutable_data_ptr<int64_t>();
  votes[Culprit] = !error ? 2 * size : is_echo ? size + rank_ : rank_;
  votes[RaisedByItself] = error && !is_echo;
  const Work voting =
      all_reduce(votes_, ReduceOp::Min, {.group = control_, .async_op = bool(error)});
  // The others may be waiting for this rank inside the model.
  if (error && !voting.wait_for(timing::kTimeToRaiseToo)) {
    for (const auto& group : groups_of_model()) group->abort(cause.detail);
  }
  voting.wait();
  if (votes[Culprit] == 2 * size) [[likely]]
    return {};

  // Only now has every rank decided whether to abort.
  votes[HasSoundGroups] = !has_a_group_failed();
  all_reduce(votes_, ReduceOp::Min, {.group = control_});
  const int culprit = static_cast<int>(votes[Culprit] % size);
  cause = share_cause(cause, culprit, control_);
  if (votes[HasSoundGroups] == 0) {
    has_joined_ = false;
    destroy_process_group();
  }
  try {
    if (culprit != rank_) throw_error(cause.kind, cause.detail);
  } catch (const Error&) {
    error = std::current_exception();
  }
  return {error, votes[RaisedByItself] != 0};
}

std::vector<int> ServingRank::leave(const std::string& reason) {
  has_joined_ = false;
  std::vector<int> failed;
  for (const auto& group : frontend_->groups()) {
    std::ranges::copy(group->watch().recovery()->failed_ranks(), std::back_inserter(failed));
    group->abort(group->watch().self().name() + " left the shard set: " + reason);
  }
  try {
    destroy_process_group();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the failure is known.
  }
  return failed;
}

std::vector<std::shared_ptr<Group>> ServingRank::groups_of_model() const {
  auto groups = frontend_->groups();
  std::erase(groups, frontend_->find(control_.name()));
  return groups;
}

bool ServingRank::has_a_group_failed() const {
  return std::ranges::any_of(groups_of_model(),
                             [](const auto& group) { return group->watch().has_failed(); });
}

}  // namespace dist_c10d
