// Making, splitting and ending communicators. A handle stays valid, so that a late use is an error.
#include <algorithm>

#include "nccl/communicator.h"

using namespace cuda_double;

namespace {

template <class T>
std::vector<T> all_gather_on_host(ncclComm& comm, T own) {
  std::vector<T> all(comm.size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm.size; ++peer) {
    transfers.push_back({true, peer, std::as_writable_bytes(std::span(&own, 1))});
    transfers.push_back({false, peer, std::as_writable_bytes(std::span(&all[peer], 1))});
  }
  comm.exchange(Traffic::Bootstrap, transfers);
  return all;
}

ncclComm_t split(ncclComm& parent, int color, int key) {
  struct Choice {
    int color, key, rank;
  };
  auto members = all_gather_on_host(parent, Choice{color, key, parent.rank});
  std::erase_if(members, [&](const Choice& other) { return other.color != color; });
  std::ranges::stable_sort(members, {}, &Choice::key);
  const auto rank = std::ranges::find(members, parent.rank, &Choice::rank) - members.begin();
  const bool takes_part = color != NCCL_SPLIT_NOCOLOR;
  const auto ids =
      all_gather_on_host(parent, takes_part && rank == 0 ? Segment::create() : ncclUniqueId());
  if (!takes_part) return nullptr;
  auto* const child = new ncclComm(rank, members.size(), parent.is_blocking);
  child->join(ids[members[0].rank]);
  return child;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl_version();
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_warning; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_api([&] { *id = Segment::create(); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_api([&] {
    const ncclComm_t made = *comm = new ncclComm(rank, size, !config || config->blocking != 0);
    made->run([made, id] { made->join(id); });
  });
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                           ncclConfig_t* /*config*/) {
  return nccl_api([&] { *comm = split(*parent, color, key); });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return nccl_api([&] { *size = comm->size; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return nccl_api([&] { *rank = comm->rank; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (comm == nullptr) return ncclInvalidArgument;
  *error = comm->async_error;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* buffer, size_t /*size*/, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t /*comm*/, void* /*handle*/) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm != nullptr) comm->release(/*abort=*/false);
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) {
  if (comm != nullptr) comm->revoke();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr) comm->release(/*abort=*/true);
  return ncclSuccess;
}
}
