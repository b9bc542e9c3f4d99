// Capturing streams into graphs, and replaying them.
#include <utility>

#include "cuda/runtime.h"

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  /// One for each stream that was captured, so that branches still run side by side.
  std::map<cudaStream_t, cuda_double::Queue*> branches;
};

namespace cuda_double {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaStreamCaptureStatus status_of(const CUstream_st& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                        : cudaStreamCaptureStatusActive;
}

/// Whether the origin has waited for every node of the graph.
bool is_joined(const Capture& capture) {
  const Dependencies& awaited = capture.origin->dependencies;
  for (size_t node = 0; node < capture.graph->nodes.size(); ++node) {
    const auto last = awaited.find(capture.graph->nodes[node].stream);
    if (last == awaited.end() || last->second < node) return false;
  }
  return true;
}

cudaGraph_t end_capture(CUstream_st& origin) {
  const std::lock_guard lock(runtime_mutex());
  const auto capture = origin.capture;
  if (!capture) throw cudaErrorIllegalState;
  if (capture->origin != &origin) invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  const bool joined = is_joined(*capture);
  auto graph = std::move(capture->graph);
  for (const cudaStream_t stream : all_streams()) {
    if (stream->capture != capture) continue;
    stream->capture = nullptr;
    stream->dependencies.clear();
  }
  if (capture->is_invalidated) throw cudaErrorStreamCaptureInvalidated;
  if (!joined) throw cudaErrorStreamCaptureUnjoined;
  return graph.release();
}

void replay(const CUgraphExec_st& executable, Queue& queue) {
  const std::lock_guard lock(runtime_mutex());
  for (const auto& [stream, branch] : executable.branches) branch->follow(queue.end());
  std::vector<Queue::Mark> ends;
  for (const Node& node : executable.graph->nodes) {
    Queue& branch = *executable.branches.at(node.stream);
    for (const auto& [stream, earlier] : node.dependencies) branch.follow(ends[earlier]);
    ends.push_back(branch.push([graph = executable.graph, &node] { node.operation(); }));
  }
  for (const auto& [stream, branch] : executable.branches) queue.follow(branch->end());
}

}  // namespace

void invalidate(Capture& capture, cudaError_t error) {
  capture.is_invalidated = true;
  throw error;
}

uint64_t capture_id(cudaStream_t stream) {
  const std::lock_guard lock(runtime_mutex());
  const auto& capture = resolve(stream).capture;
  return capture ? capture->id : 0;
}

void check_unsafe_call() {
  const std::lock_guard lock(runtime_mutex());
  for (const cudaStream_t stream : all_streams()) {
    if (stream->capture && forbids_unsafe_calls(*stream->capture)) {
      invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported);
    }
  }
}

}  // namespace cuda_double

using namespace cuda_double;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return api([&] {
    static uint64_t last_id = 0;
    const std::lock_guard lock(runtime_mutex());
    CUstream_st& stream = resolve(handle);
    if (stream.is_default) throw cudaErrorStreamCaptureUnsupported;
    if (stream.capture) throw cudaErrorIllegalState;
    stream.capture = std::make_shared<Capture>(++last_id, mode, &stream);
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return api([&] { *graph = end_capture(resolve(stream)); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* count) {
  return api([&] {
    const std::lock_guard lock(runtime_mutex());
    const CUstream_st& stream = resolve(handle);
    *status = status_of(stream);
    if (id && stream.capture) *id = stream.capture->id;
    if (graph && stream.capture) *graph = stream.capture->graph.get();
    if (count) *count = 0;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph->nodes.size();
  return nodes == nullptr ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy,
                                 unsigned /*references*/, unsigned /*flags*/) {
  *object = new CUuserObject_st{{pointer, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned /*count*/, unsigned flags) {
  graph->user_objects.push_back(object->object);
  if (flags == cudaGraphUserObjectMove) delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  for (const Node& node : graph->nodes) {
    Queue*& branch = (*executable)->branches[node.stream];
    if (branch == nullptr) branch = new Queue;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return api([&] { replay(*executable, resolve(stream).queue); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
}
