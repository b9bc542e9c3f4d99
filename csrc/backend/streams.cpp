#include "backend/streams.h"

#include <algorithm>

#include "backend/plugins.h"
#include "base/mutex.h"
#include "base/process.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

struct SpareStream {
  c10::Stream stream;
  bool high_priority;
};

auto spare_streams() { return process_singleton<Synchronized<std::vector<SpareStream>>>().lock(); }

}  // namespace

c10::Stream borrow_stream(c10::Device device, bool high_priority) {
  const NcclPlugin* plugin = find_nccl_plugin();
  if (plugin == nullptr) {
    return c10::impl::VirtualGuardImpl(device.type())
        .getStreamFromGlobalPool(device, high_priority);
  }
  const auto spares = spare_streams();
  // That of a failed group may still be stuck.
  const auto idle = std::ranges::find_if(spares.value, [&](const SpareStream& spare) {
    return spare.stream.device() == device && spare.high_priority == high_priority &&
           capture_id(spare.stream) == 0 && is_reached(end_of(spare.stream));
  });
  if (idle == spares->end()) return plugin->new_stream(device, high_priority);
  const c10::Stream stream = idle->stream;
  spares->erase(idle);
  return stream;
}

void return_stream(const c10::Stream& stream, bool high_priority) {
  if (find_nccl_plugin() != nullptr) spare_streams()->push_back({stream, high_priority});
}

uint64_t capture_id(const c10::Stream& stream) {
  const NcclPlugin* plugin = find_nccl_plugin();
  return plugin ? plugin->capture_id(stream) : 0;
}

void check_not_captured(c10::Device device, const char* what) {
  if (capture_id(current_stream(device)) == 0) return;
  throw Unavailable(what, " cannot be captured in a CUDA graph");
}

bool is_reached(const c10::Event& event) {
  const NcclPlugin* plugin = find_nccl_plugin();
  return plugin ? plugin->is_reached(event) : event.query();
}

}  // namespace dist_c10d
