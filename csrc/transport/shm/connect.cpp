#include "transport/shm/connect.h"

#include <system_error>

#include "base/limits.h"
#include "dist_c10d/errors.h"
#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

/// The host's leader makes the memory, and hands it to those members whom the kernel knows as the
/// same user. The rest get a frame without it.
Descriptor share_memory(Bootstrap& bootstrap, const std::vector<int>& members, size_t size,
                        std::string& objection, const Deadline& deadline) {
  Overlay& overlay = bootstrap.overlay();
  if (const int leader = members.front(); bootstrap.rank() != leader) {
    bootstrap.receive(leader, deadline);
    if (!overlay.has_link(leader, is_same_user)) objection = "it runs as another user";
    return overlay.take_attachment();
  }
  Descriptor memory;
  try {
    memory = Segment::create(size);
  } catch (const std::system_error& error) {
    objection = error.what();
  }
  for (const int peer : std::span(members).subspan(1)) {
    overlay.send(peer, "", overlay.has_link(peer, is_same_user) ? memory.get() : -1);
  }
  return memory;
}

}  // namespace

std::string probe_shm() {
  try {
    const Segment trial(Segment::create(1), 1);
    return "";
  } catch (const std::system_error& error) {
    return error.what();
  }
}

std::vector<std::shared_ptr<Transport>> connect_shm(Bootstrap& bootstrap, const Host& host,
                                                    int count, const Deadline& deadline) {
  const int size = static_cast<int>(host.members().size());
  std::vector<size_t> starts = {0};
  while (count-- > 0) starts.push_back(Layout(size, nullptr, starts.back()).total_bytes());
  const size_t total = starts.back();
  starts.pop_back();

  std::string objection;
  std::shared_ptr<Segment> segment;
  if (size > kMaxShmSize) {
    objection = concat("shm takes at most ", kMaxShmSize, " members");
  } else {
    const Descriptor memory = share_memory(bootstrap, host.members(), total, objection, deadline);
    try {
      if (objection.empty()) segment = std::make_shared<Segment>(memory, total);
    } catch (const std::system_error& error) {
      objection = error.what();
    }
  }
  bootstrap.require(objection, "the members cannot share memory: ", deadline);

  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(starts.size());
  for (const size_t start : starts) {
    transports.push_back(std::make_shared<ShmTransport>(
        segment, host.placement.local_rank(bootstrap.rank()), size,
        ShmTransport::Options{.polling = host.polling, .start = start}));
  }
  return transports;
}

}  // namespace dist_c10d
