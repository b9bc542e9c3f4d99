// Compiled and exported graphs find groups by name in c10d's registry, so ours are in it too.
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/mutex.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/interop.h"
#include "dist_c10d/torch_backend.h"
#include "frontend/frontend.h"

namespace dist_c10d {
namespace {

using View = c10::intrusive_ptr<c10d::ProcessGroup>;

/// Owns the views, since c10d's registry holds weak references.
struct Published {
  Mutex mutex;
  std::unordered_map<std::string, View> views GUARDED_BY(mutex);
};

View make_view(const ProcessGroup& group) {
  View view = c10::make_intrusive<TorchProcessGroup>(
      c10::make_intrusive<TorchBackend>(group, /*owns_group=*/false));
  view->setGroupName(group.name());
  return view;
}

/// Bare numbers are torch.distributed's names. It calls its default group "0", and so do the graphs
/// exported from it; with no interpreter in the process, ours can answer to that.
std::vector<std::string> c10d_names(const std::string& name) {
  if (name == kWorld && !is_embedded()) return {name, "0"};
  return parse_integer(name) ? std::vector<std::string>() : std::vector{name};
}

View registered_as(const std::string& name) {
  try {
    return c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    return {};
  }
}

View find_published(const std::string& name) {
  Published& published = process_singleton<Published>();
  const MutexLock lock(published.mutex);
  const auto found = published.views.find(name);
  return found == published.views.end() ? View() : found->second;
}

void register_view(const std::string& name, const View& view) {
  for (const std::string& c10d_name : c10d_names(name)) {
    try {
      c10d::register_process_group(c10d_name, view);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it is there, or is another's.
    }
  }
}

/// A name that c10d already has is left to its owner.
void publish_to_c10d(const std::string& name) {
  const View view = make_view(name);
  {
    Published& published = process_singleton<Published>();
    const MutexLock lock(published.mutex);
    published.views.emplace(name, view);
  }
  register_view(name, view);
}

void withdraw_from_c10d(const std::string& name) {
  const View view = find_published(name);
  if (!view) return;
  for (const std::string& c10d_name : c10d_names(name)) {
    if (registered_as(c10d_name) == view) c10d::unregister_process_group(c10d_name);
  }
  Published& published = process_singleton<Published>();
  const MutexLock lock(published.mutex);
  published.views.erase(name);
}

void mirror(const std::string& name) {
  withdraw_from_c10d(name);
  if (Frontend::of_process().resolve(name)) publish_to_c10d(name);
}

[[maybe_unused]] const bool kMirrorsNames = [] {
  Frontend::observe_names([](const std::string& name) {
    mirror(name);
    if (name == kTorchWorld && !Frontend::of_process().find(kWorld)) mirror(kWorld);
  });
  return true;
}();

}  // namespace

View to_torch(const ProcessGroup& group) {
  const Frontend& frontend = Frontend::current();
  frontend.get(group);
  View view = frontend.is_local() ? View() : find_published(group.name());
  if (!view) return make_view(group);
  register_view(group.name(), view);  // Destroying torch.distributed's groups empties the registry.
  return view;
}

}  // namespace dist_c10d
