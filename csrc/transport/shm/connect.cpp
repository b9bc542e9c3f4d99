#include "transport/shm/connect.h"

#include <system_error>

#include "base/limits.h"
#include "dist_c10d/errors.h"
#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

/// Group rank 0 makes the memory, and hands it to those members whom the kernel knows as the same
/// user. The rest get a frame without it.
Descriptor share_memory(Bootstrap& bootstrap, size_t size, std::string& objection,
                        const Deadline& deadline) {
  if (bootstrap.rank() != 0) {
    bootstrap.receive(0, deadline);
    if (!is_same_user(bootstrap.link(0).socket())) objection = "it runs as another user";
    return bootstrap.link(0).take_attachment();
  }
  Descriptor memory;
  try {
    memory = Segment::create(size);
  } catch (const std::system_error& error) {
    objection = error.what();
  }
  for (int peer = 1; peer < bootstrap.size(); ++peer) {
    Link& link = bootstrap.link(peer);
    link.send("", is_same_user(link.socket()) ? memory.get() : -1);
  }
  return memory;
}

Polling choose_polling(const Roster& roster) {
  // With a core to itself, a thread that yields uses as much of the quota as one that spins.
  if (roster.exceeds_a_quota()) return Polling::None;
  return roster.is_crowded() ? Polling::Yield : Polling::Spin;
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

std::unique_ptr<Transport> connect_shm(Bootstrap& bootstrap, const Store& /*store*/,
                                       const Deadline& deadline) {
  const auto refuse = [&](const auto&... reason) {
    // Or a member that is still connecting would take this one for lost.
    bootstrap.vote("", deadline);
    throw Unavailable(reason...);
  };
  if (!bootstrap.roster().is_on_one_host())
    refuse("shm needs all members on one host, in one network namespace");
  if (bootstrap.size() > kMaxShmSize) refuse("shm takes at most ", kMaxShmSize, " members");

  const size_t size = Layout(bootstrap.size()).total_bytes();
  std::string objection;
  const Descriptor memory = share_memory(bootstrap, size, objection, deadline);
  std::shared_ptr<Segment> segment;
  try {
    if (objection.empty()) segment = std::make_shared<Segment>(memory, size);
  } catch (const std::system_error& error) {
    objection = error.what();
  }
  objection = bootstrap.vote(objection, deadline);
  if (!objection.empty()) throw Unavailable("the members cannot share memory: ", objection);

  return std::make_unique<ShmTransport>(std::move(segment), bootstrap.rank(), bootstrap.size(),
                                        ShmTransport::Options{choose_polling(bootstrap.roster())});
}

}  // namespace dist_c10d
