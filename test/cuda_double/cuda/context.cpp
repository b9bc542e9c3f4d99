// Initialising CUDA, and loading kernels lazily.
#include <cuda.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <string_view>

#include "cuda/runtime.h"

namespace cuda_double {
namespace {

struct Context {
  static Context& instance() {
    static auto* const context = new Context;
    return *context;
  }

  Context() {
    pthread_atfork(nullptr, nullptr, [] { instance().is_forked = true; });
    const char* mode = std::getenv("CUDA_MODULE_LOADING");
    loads_lazily = mode == nullptr || std::string_view(mode) != "EAGER";
  }

  bool is_forked = false;
  bool loads_lazily;
  /// Held while a kernel is loaded.
  std::mutex mutex;
  std::set<std::pair<int, std::string>> loaded;
};

std::vector<Queue::Mark> ends_of_streams(int device) {
  const std::lock_guard lock(runtime_mutex());
  std::vector<Queue::Mark> ends;
  for (const cudaStream_t stream : all_streams()) {
    if (stream->device == device) ends.push_back(stream->queue.end());
  }
  return ends;
}

}  // namespace

void enter_context() {
  Context& context = Context::instance();
  if (context.is_forked) throw cudaErrorInitializationError;
  if (!context.loads_lazily) return;
  const std::lock_guard wait_for_loading(context.mutex);
}

void drain(int device) {
  for (const Queue::Mark& end : ends_of_streams(device)) end.wait();
}

void load_kernel(const std::string& name) {
  Context& context = Context::instance();
  if (!context.loads_lazily) return;
  const auto ends = ends_of_streams(current_device());
  const std::lock_guard lock(context.mutex);
  if (!context.loaded.emplace(current_device(), name).second) return;
  for (const Queue::Mark& end : ends) end.wait();
}

}  // namespace cuda_double

extern "C" CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode* mode) {
  *mode = cuda_double::Context::instance().loads_lazily ? CU_MODULE_LAZY_LOADING
                                                        : CU_MODULE_EAGER_LOADING;
  return CUDA_SUCCESS;
}
