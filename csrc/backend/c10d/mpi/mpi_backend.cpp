// The "mpi" backend, and the worked example of a backend: it uses nothing of dist_c10d but its
// public headers. The library hands it dense CPU tensors of the common dtypes, one call at a time,
// on a thread that may block. So the collectives here simply block.
#include <dist_c10d/interop.h>

#include "communicator.h"

namespace {

using namespace dist_c10d::mpi;
using dist_c10d::Tensors;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

int to_count(int64_t count) {
  if (count > INT_MAX) throw dist_c10d::Unavailable("MPI cannot count to ", count);
  return static_cast<int>(count);
}

int bytes_in(const at::Tensor& tensor) { return to_count(static_cast<int64_t>(tensor.nbytes())); }

void* data_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) throw dist_c10d::Unavailable("the mpi backend takes only CPU tensors");
  return tensor.data_ptr();
}

MPI_Datatype datatype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kByte: return MPI_UINT8_T;
    case at::kChar: return MPI_INT8_T;
    case at::kInt: return MPI_INT32_T;
    case at::kLong: return MPI_INT64_T;
    case at::kFloat: return MPI_FLOAT;
    case at::kDouble: return MPI_DOUBLE;
    default: throw dist_c10d::Unavailable("MPI cannot reduce ", tensor.scalar_type());
  }
}

MPI_Op op_of(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::PRODUCT: return MPI_PROD;
    case c10d::ReduceOp::MIN: return MPI_MIN;
    case c10d::ReduceOp::MAX: return MPI_MAX;
    case c10d::ReduceOp::BAND: return MPI_BAND;
    case c10d::ReduceOp::BOR: return MPI_BOR;
    case c10d::ReduceOp::BXOR: return MPI_BXOR;
    default: return MPI_SUM;
  }
}

/// MPI has no 16-bit floats.
at::Tensor widened(const at::Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

/// The parts of a flat tensor, as `MPI_Alltoallw` takes them. Only some members know that a gather
/// is too large for MPI's counts, so it cannot be refused: such a part gets a datatype of its own.
struct Parts {
  Parts(const at::Tensor& tensor, const std::vector<int64_t>& splits) {
    MPI_Aint offset = 0;
    for (const int64_t split : splits) {
      const MPI_Aint bytes = split * tensor.element_size();
      const bool fits = bytes == 0 || offset + bytes <= INT_MAX;
      counts.push_back(fits ? static_cast<int>(bytes) : 1);
      offsets.push_back(fits && bytes != 0 ? static_cast<int>(offset) : 0);
      types.push_back(fits ? MPI_BYTE : make_type(offset, bytes));
      offset += bytes;
    }
  }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts() {
    for (MPI_Datatype& type : types) {
      if (type != MPI_BYTE) MPI_Type_free(&type);
    }
  }

  static MPI_Datatype make_type(MPI_Aint offset, MPI_Aint bytes) {
    constexpr MPI_Aint kLongestPiece = MPI_Aint{1} << 30;
    std::vector<int> lengths;
    std::vector<MPI_Aint> starts;
    for (MPI_Aint done = 0; done < bytes; done += kLongestPiece) {
      lengths.push_back(static_cast<int>(std::min(kLongestPiece, bytes - done)));
      starts.push_back(offset + done);
    }
    MPI_Datatype type = MPI_DATATYPE_NULL;
    check(MPI_Type_create_hindexed(static_cast<int>(lengths.size()), lengths.data(), starts.data(),
                                   MPI_BYTE, &type));
    check(MPI_Type_commit(&type));
    return type;
  }

  std::vector<int> counts;
  std::vector<int> offsets;
  std::vector<MPI_Datatype> types;
};

/// With no request, a call that has already ended.
class MpiWork final : public c10d::Work {
 public:
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (request == MPI_REQUEST_NULL) return true;
    check_has_not_ended();
    const int status = MPI_Wait(&request, &status_);
    if (expected_bytes) check_length(status);
    check(status);
    return true;
  }
  int sourceRank() const override { return status_.MPI_SOURCE; }

  MPI_Request request = MPI_REQUEST_NULL;
  /// For a receive.
  std::optional<int> expected_bytes;

 private:
  void check_length(int status) {
    int kind = MPI_SUCCESS;
    int bytes = 0;
    MPI_Error_class(status, &kind);
    if (kind == MPI_SUCCESS) MPI_Get_count(&status_, MPI_BYTE, &bytes);
    if (kind != MPI_ERR_TRUNCATE && (kind != MPI_SUCCESS || bytes == expected_bytes)) return;
    throw dist_c10d::Mismatch("the group's rank ", status_.MPI_SOURCE, " sent ",
                              kind == MPI_SUCCESS ? std::to_string(bytes) + " bytes" : "more",
                              " to a buffer of ", *expected_bytes, " bytes");
  }

  MPI_Status status_{};
};

class MpiBackend final : public c10d::Backend {
 public:
  MpiBackend(MPI_Comm comm, int rank, int size) : Backend(rank, size), own_comm_(comm) {}

  const std::string getBackendName() const override { return "mpi"; }
  void shutdown() override {
    if (!has_ended()) MPI_Comm_free(&own_comm_);
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*opts*/) override {
    return done(MPI_Barrier(comm()));
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return done(
        MPI_Bcast(data_of(tensors[0]), bytes_in(tensors[0]), MPI_BYTE, opts.rootRank, comm()));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    const at::Tensor wide = widened(tensors[0]);
    check(MPI_Allreduce(MPI_IN_PLACE, data_of(wide), to_count(wide.numel()), datatype_of(wide),
                        op_of(opts.reduceOp), comm()));
    return store(wide, opts.reduceOp, tensors[0]);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    const at::Tensor wide = widened(tensors[0]);
    const at::Tensor result = at::empty_like(wide);
    check(MPI_Reduce(data_of(wide), data_of(result), to_count(wide.numel()), datatype_of(wide),
                     op_of(opts.reduceOp), opts.rootRank, comm()));
    return rank_ == opts.rootRank ? store(result, opts.reduceOp, tensors[0]) : done();
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    const at::Tensor wide = widened(at::stack(inputs[0]));
    const at::Tensor result = at::empty_like(wide[0]);
    check(MPI_Reduce_scatter_block(data_of(wide), data_of(result), to_count(result.numel()),
                                   datatype_of(wide), op_of(opts.reduceOp), comm()));
    return store(result, opts.reduceOp, outputs[0]);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*opts*/) override {
    const at::Tensor all = inputs[0].new_empty({size_, inputs[0].numel()});
    const int bytes = bytes_in(inputs[0]);
    check(
        MPI_Allgather(data_of(inputs[0]), bytes, MPI_BYTE, data_of(all), bytes, MPI_BYTE, comm()));
    for (int rank = 0; rank < size_; ++rank) outputs[0][rank].copy_(all[rank].view_as(inputs[0]));
    return done();
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& /*opts*/) override {
    check_has_not_ended();
    const Parts sent(input, input_splits);
    const Parts received(output, output_splits);
    return done(MPI_Alltoallw(data_of(input), sent.counts.data(), sent.offsets.data(),
                              sent.types.data(), data_of(output), received.counts.data(),
                              received.offsets.data(), received.types.data(), comm()));
  }

  WorkPtr send(Tensors& tensors, int dst, int tag) override {
    auto work = c10::make_intrusive<MpiWork>();
    check(MPI_Isend(data_of(tensors[0]), bytes_in(tensors[0]), MPI_BYTE, dst, tag, comm(),
                    &work->request));
    return work;
  }

  WorkPtr recv(Tensors& tensors, int src, int tag) override {
    auto work = c10::make_intrusive<MpiWork>();
    work->expected_bytes = bytes_in(tensors[0]);
    check(MPI_Irecv(data_of(tensors[0]), bytes_in(tensors[0]), MPI_BYTE, src, tag, comm(),
                    &work->request));
    return work;
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, MPI_ANY_SOURCE, tag);
  }

 private:
  static WorkPtr done(int status = MPI_SUCCESS) {
    check(status);
    return c10::make_intrusive<MpiWork>();
  }

  WorkPtr store(const at::Tensor& result, const c10d::ReduceOp& op,
                const at::Tensor& output) const {
    output.copy_(op.op_ == c10d::ReduceOp::AVG ? result.div_(size_) : result);
    return done();
  }

  MPI_Comm comm() const {
    check_has_not_ended();
    return own_comm_;
  }

  MPI_Comm own_comm_;
};

dist_c10d::TorchGroup create(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                             dist_c10d::Duration /*timeout*/) {
  return c10::make_intrusive<MpiBackend>(make_communicator(*store, rank, size), rank, size);
}

[[maybe_unused]] const bool kRegistered = (dist_c10d::register_backend("mpi", create), true);

}  // namespace
