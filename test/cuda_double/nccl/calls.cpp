// Collectives, messages, and groups of them.
#include <algorithm>
#include <cstring>
#include <utility>

#include "nccl/arithmetic.h"

using namespace cuda_double;

namespace {

using Bytes = std::span<std::byte>;
using Parts = std::vector<std::optional<Bytes>>;

/// What a group has gathered for one communicator. Its messages progress together.
struct Plan {
  ncclComm_t comm;
  cudaStream_t stream;
  std::vector<Operation> collectives;
  std::vector<Transfer> messages;
};

thread_local int group_depth = 0;
thread_local std::vector<Plan> plans;

Plan& plan_for(ncclComm_t comm, cudaStream_t stream) {
  if (comm == nullptr) throw ncclInvalidArgument;
  comm->check_ready();
  const auto found = std::ranges::find(plans, comm, &Plan::comm);
  Plan& plan = found == plans.end() ? plans.emplace_back(comm, stream) : *found;
  if (plan.stream != stream) throw ncclInvalidUsage;  // NCCL would join the streams.
  return plan;
}

std::vector<Transfer> with_each(const Parts& sends, const Parts& receives) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < std::ssize(sends); ++peer) {
    if (sends[peer]) transfers.push_back({true, peer, *sends[peer]});
    if (receives[peer]) transfers.push_back({false, peer, *receives[peer]});
  }
  return transfers;
}

void launch_plan(const Plan& plan) {
  const Parts everyone(plan.comm->size, Bytes());
  if (!plan.collectives.empty()) {
    plan.comm->connect(Traffic::Collectives, with_each(everyone, everyone));
  }
  plan.comm->connect(Traffic::Messages, plan.messages);
  plan.comm->launch(plan.stream, [plan] {
    for (const Operation& collective : plan.collectives) collective();
    plan.comm->exchange(Traffic::Messages, plan.messages);
  });
}

/// A call outside any group is a group of its own.
ncclResult_t in_group(const std::function<void()>& add) {
  ncclGroupStart();
  const ncclResult_t added = nccl_api(add);
  const ncclResult_t launched = ncclGroupEnd();
  return added != ncclSuccess ? added : launched;
}

Bytes device_bytes(const void* pointer, size_t size) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, pointer);
  if (size != 0 && attributes.type == cudaMemoryTypeUnregistered) throw ncclInvalidArgument;
  return {host_address(pointer), size};
}

/// One member's side of a collective, in which each block holds `count` elements.
class Collective {
 public:
  enum class Kind : uint8_t { Broadcast, AllGather, Reduce, ReduceScatter, AllReduce };

  Collective(Kind kind, ncclComm_t comm, size_t count, ncclDataType_t type, int root = 0,
             ncclRedOp_t op = ncclSum)
      : comm_(comm),
        kind_(kind),
        root_(root),
        block_(count * width_of(type)),
        reduction_{type, op} {
    if (comm == nullptr || root < 0 || root >= comm->size) throw ncclInvalidArgument;
    if (op >= ncclNumOps) reduction_ = {type, ncclSum, comm->premultipliers.at(op - ncclNumOps)};
  }

  void add(const void* input, void* output, cudaStream_t stream) const {
    if (block_ == 0) return;
    const size_t whole = block_ * comm_->size;
    const bool is_root = comm_->rank == root_;
    const size_t read = kind_ == Kind::ReduceScatter ? whole : block_;
    const size_t written = kind_ == Kind::AllGather ? whole : block_;
    const Bytes in = device_bytes(input, kind_ == Kind::Broadcast && !is_root ? 0 : read);
    const Bytes out = device_bytes(output, kind_ == Kind::Reduce && !is_root ? 0 : written);
    plan_for(comm_, stream).collectives.emplace_back([*this, in, out] { run(in, out); });
  }

 private:
  void run(Bytes in, Bytes out) const {
    std::vector<std::byte> own = reduction_.contribution(in, comm_->size);
    const Parts nobody(comm_->size);
    const bool is_root = comm_->rank == root_;
    switch (kind_) {
      case Kind::Broadcast: return exchange(is_root ? to_all(own) : nobody, at_root(out));
      case Kind::AllGather: return exchange(to_all(own), cut(out));
      case Kind::Reduce:
        return is_root ? reduce(at_root(own), out) : exchange(at_root(own), nobody);
      case Kind::ReduceScatter: return reduce(cut(own), out);
      case Kind::AllReduce: break;
    }
    // In two steps, so that a member that is aborted in the first hands on garbage, as in a ring.
    const Bytes reduced = *cut(own)[comm_->rank];
    reduce(cut(own), reduced);
    exchange(to_all(reduced), cut(out));
  }

  void exchange(const Parts& sends, const Parts& receives) const {
    comm_->exchange(Traffic::Collectives, with_each(sends, receives));
  }

  void reduce(const Parts& sends, Bytes result) const {
    std::vector parts(result.size() * comm_->size, std::byte{0x5a});
    exchange(sends, cut(parts));
    reduction_.combine(parts, result);
  }

  Parts to_all(Bytes bytes) const { return Parts(comm_->size, bytes); }

  Parts at_root(Bytes bytes) const {
    Parts parts(comm_->size);
    parts[root_] = bytes;
    return parts;
  }

  Parts cut(Bytes bytes) const {
    const size_t width = width_of(reduction_.type);
    const auto start = [&](int member) {
      return bytes.size() / width * member / comm_->size * width;
    };
    Parts parts;
    for (int member = 0; member < comm_->size; ++member) {
      parts.emplace_back(bytes.subspan(start(member), start(member + 1) - start(member)));
    }
    return parts;
  }

  ncclComm_t comm_;
  Kind kind_;
  int root_;
  size_t block_;
  Reduction reduction_;
};

using enum Collective::Kind;

void add_message(bool is_send, const void* buffer, size_t size, int peer, ncclComm_t comm,
                 cudaStream_t stream) {
  Plan& plan = plan_for(comm, stream);
  if (peer < 0 || peer >= comm->size) throw ncclInvalidArgument;
  plan.messages.push_back({is_send, peer, device_bytes(buffer, size)});
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (const Plan& plan : std::exchange(plans, {})) {
    if (result != ncclSuccess && result != ncclInProgress) break;
    result = nccl_api([&] { plan.comm->run([plan] { launch_plan(plan); }); });
  }
  return result;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return nccl_api([&] {
    *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->premultipliers.size());
    Premultiplier& factor = comm->premultipliers.emplace_back();
    if (residence == ncclScalarDevice) {
      factor.on_device = device_bytes(scalar, width_of(type)).data();
    } else {
      std::memcpy(&factor.immediate, scalar, width_of(type));
    }
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t /*op*/, ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return in_group(
      [&] { Collective(Broadcast, comm, count, type, root).add(input, output, stream); });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return in_group([&] { Collective(AllGather, comm, count, type).add(input, output, stream); });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return in_group(
      [&] { Collective(Reduce, comm, count, type, root, op).add(input, output, stream); });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return in_group(
      [&] { Collective(ReduceScatter, comm, count, type, 0, op).add(input, output, stream); });
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return in_group(
      [&] { Collective(AllReduce, comm, count, type, 0, op).add(input, output, stream); });
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return in_group([&] { add_message(true, input, count * width_of(type), peer, comm, stream); });
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return in_group([&] { add_message(false, output, count * width_of(type), peer, comm, stream); });
}

// NCCL makes these two of messages as well.

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return in_group([&] {
    const size_t block = count * width_of(type);
    for (int peer = 0; peer < comm->size; ++peer) {
      add_message(true, static_cast<const char*>(input) + peer * block, block, peer, comm, stream);
      add_message(false, static_cast<char*>(output) + peer * block, block, peer, comm, stream);
    }
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return in_group([&] {
    const size_t block = count * width_of(type);
    add_message(true, input, block, root, comm, stream);
    for (int peer = 0; peer < comm->size && comm->rank == root; ++peer) {
      add_message(false, static_cast<char*>(output) + peer * block, block, peer, comm, stream);
    }
  });
}
}
