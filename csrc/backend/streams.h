// GPU streams and events, with no CUDA header. What libtorch's device-neutral interface lacks comes
// from the NCCL plugin; without that, streams are its pool's and captures go unnoticed.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace dist_c10d {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The point that `stream` has been given work up to.
inline c10::Event end_of(const c10::Stream& stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

/// A stream that nobody else has. Those of libtorch's pool are dealt out in turn, and a pending
/// receive would hold up whoever shares its stream.
c10::Stream borrow_stream(c10::Device device, bool high_priority);
/// Streams are lent again, and never destroyed, because the allocator caches memory by stream.
void return_stream(const c10::Stream& stream, bool high_priority);

/// Of the CUDA graph that the stream is being captured into, or 0.
uint64_t capture_id(const c10::Stream& stream);
/// Throws `Unavailable`, saying that `what` cannot be, if the device's current stream is being
/// captured.
void check_not_captured(c10::Device device, const char* what);

/// Unlike `query`, this may be asked while a graph is being captured.
bool is_reached(const c10::Event& event);

}  // namespace dist_c10d
