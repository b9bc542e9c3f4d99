#include "dist_c10d/backend/shm/connect.h"

#include <system_error>

#include "dist_c10d/backend/shm/shm_transport.h"
#include "dist_c10d/base/limits.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

/// Group rank 0 makes the memory, and hands it to those members whom the kernel knows as the same
/// user. The rest get a frame without it.
Descriptor share_memory(Mesh& mesh, size_t size, std::string& objection, const Patience& patience) {
  if (mesh.rank() != 0) {
    mesh.receive(0, patience);
    if (!is_same_user(mesh.link(0).socket())) objection = "it runs as another user";
    return mesh.link(0).take_attachment();
  }
  Descriptor memory;
  try {
    memory = Segment::create(size);
  } catch (const std::system_error& error) {
    objection = error.what();
  }
  for (int peer = 1; peer < mesh.size(); ++peer) {
    Link& link = mesh.link(peer);
    link.send("", is_same_user(link.socket()) ? memory.get() : -1);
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

std::unique_ptr<Transport> connect_shm(Mesh& mesh, const Patience& patience) {
  const auto refuse = [&](const auto&... reason) {
    mesh.vote("", patience);  // Or a member that is still connecting would take this one for lost.
    throw Unavailable(reason...);
  };
  if (!mesh.roster().is_on_one_host())
    refuse("shm needs all members on one host, in one network namespace");
  if (mesh.size() > kMaxShmSize) refuse("shm takes at most ", kMaxShmSize, " members");

  const size_t size = Layout(mesh.size()).total_bytes();
  std::string objection;
  const Descriptor memory = share_memory(mesh, size, objection, patience);
  std::shared_ptr<Segment> segment;
  try {
    if (objection.empty()) segment = std::make_shared<Segment>(memory, size);
  } catch (const std::system_error& error) {
    objection = error.what();
  }
  objection = mesh.vote(objection, patience);
  if (!objection.empty()) throw Unavailable("the members cannot share memory: ", objection);

  return std::make_unique<ShmTransport>(
      std::move(segment), mesh.rank(), mesh.size(),
      ShmTransport::Options{.crowded = mesh.roster().is_crowded(), .while_asleep = poll_interrupt});
}

}  // namespace dist_c10d
