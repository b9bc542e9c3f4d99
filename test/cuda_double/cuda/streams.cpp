// Streams and events, and what may not be done with them during a capture.
#include <array>
#include <chrono>

#include "cuda/runtime.h"

struct CUevent_st {
  using Time = std::chrono::steady_clock::time_point;

  /// Null unless the event keeps time.
  std::shared_ptr<Time> time;
  cuda_double::Queue::Mark mark;
  /// Set if it was last recorded during a capture.
  std::shared_ptr<cuda_double::Capture> capture;
  cuda_double::Dependencies dependencies;
};

namespace cuda_double {
namespace {

cudaStream_t new_stream(int priority, bool is_default) {
  const std::lock_guard lock(runtime_mutex());
  return all_streams().emplace_back(new CUstream_st{current_device(), priority, is_default});
}

/// The point that the host asks about, or waits for.
Queue::Mark mark_for_host(cudaStream_t handle) {
  const std::lock_guard lock(runtime_mutex());
  CUstream_st& stream = resolve(handle);
  if (stream.capture) invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported);
  check_unsafe_call();
  return stream.queue.end();
}

Queue::Mark mark_for_host(cudaEvent_t event) {
  const std::lock_guard lock(runtime_mutex());
  if (event->capture) invalidate(*event->capture, cudaErrorCapturedEvent);
  check_unsafe_call();
  return event->mark;
}

cudaError_t query(auto handle) {
  bool is_reached = false;
  const cudaError_t error = api([&] { is_reached = mark_for_host(handle).is_reached(); });
  return error != cudaSuccess || is_reached ? error : cudaErrorNotReady;
}

cudaError_t synchronize(auto handle) {
  ++cuda_double_counts.synchronizations;
  return api([&] { mark_for_host(handle).wait(); });
}

/// Waiting for a captured event is how a stream joins a capture.
void wait_for_captured(CUstream_st& stream, const CUevent_st& event) {
  Capture& capture = *event.capture;
  if (!capture.graph) throw cudaErrorInvalidValue;  // The capture has ended.
  if (stream.is_default) invalidate(capture, cudaErrorStreamCaptureImplicit);
  if (stream.capture && stream.capture != event.capture) {
    invalidate(capture, cudaErrorStreamCaptureMerge);
  }
  stream.capture = event.capture;
  for (const auto& [other, node] : event.dependencies) {
    stream.dependencies[other] = std::max(stream.dependencies[other], node);
  }
}

}  // namespace

std::recursive_mutex& runtime_mutex() {
  static auto* const mutex = new std::recursive_mutex;
  return *mutex;
}

std::vector<cudaStream_t>& all_streams() {
  static auto* const streams = new std::vector<cudaStream_t>;
  return *streams;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamLegacy) return *stream;
  static std::array<cudaStream_t, kDevices> defaults;
  const std::lock_guard lock(runtime_mutex());
  cudaStream_t& of_device = defaults.at(current_device());
  if (of_device == nullptr) of_device = new_stream(0, /*is_default=*/true);
  return *of_device;
}

void launch(cudaStream_t handle, Operation operation) {
  const std::lock_guard lock(runtime_mutex());
  CUstream_st& stream = resolve(handle);
  if (!stream.capture) {
    stream.queue.push(std::move(operation));
    return;
  }
  if (stream.capture->is_invalidated) throw cudaErrorStreamCaptureInvalidated;
  auto& nodes = stream.capture->graph->nodes;
  nodes.push_back({&stream, stream.dependencies, std::move(operation)});
  stream.dependencies[&stream] = nodes.size() - 1;
}

void synchronize_device() {
  std::vector<Queue::Mark> marks;
  {
    const std::lock_guard lock(runtime_mutex());
    for (const cudaStream_t stream : all_streams()) {
      if (stream->device == current_device()) marks.push_back(mark_for_host(stream));
    }
  }
  ++cuda_double_counts.synchronizations;
  for (const Queue::Mark& mark : marks) mark.wait();
}

}  // namespace cuda_double

using namespace cuda_double;

extern "C" {

cudaError_t cudaDeviceSynchronize() { return api(synchronize_device); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return api([&] {
    // The others are implicitly ordered with the default stream, which is not modelled.
    if (flags != cudaStreamNonBlocking) throw cudaErrorNotSupported;
    ++cuda_double_counts.streams;
    *stream = new_stream(priority, /*is_default=*/false);
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return api([&] { *priority = resolve(stream).priority; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(stream); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return api([&] { launch(stream, [=] { function(data); }); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return api([&] {
    const std::lock_guard lock(runtime_mutex());
    CUstream_st& stream = resolve(handle);
    if (event->capture) return wait_for_captured(stream, *event);
    if (stream.capture && event->mark.queue != nullptr) {
      invalidate(*stream.capture, cudaErrorStreamCaptureIsolation);
    }
    stream.queue.follow(event->mark);
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const bool keeps_time = (flags & cudaEventDisableTiming) == 0;
  return api([&] {
    *event = new CUevent_st{keeps_time ? std::make_shared<CUevent_st::Time>() : nullptr};
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return api([&] {
    const std::lock_guard lock(runtime_mutex());
    CUstream_st& stream = resolve(handle);
    if (event->time) {
      launch(handle, [time = event->time] { *time = std::chrono::steady_clock::now(); });
    }
    event->capture = stream.capture;
    event->dependencies = stream.dependencies;
    event->mark = stream.queue.end();
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return api([&] {
    if (!start->time || !end->time) throw cudaErrorInvalidResourceHandle;
    if (!start->mark.is_reached() || !end->mark.is_reached()) throw cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
}
