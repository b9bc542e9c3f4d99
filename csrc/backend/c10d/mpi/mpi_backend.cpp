// The "mpi" backend, and the worked example of a backend: it uses nothing of dist_c10d but its
// public headers. The library hands it dense CPU tensors of the common dtypes, one call at a time,
// on a thread that may block. So the collectives here simply block.
#include <dist_c10d/embedding.h>
#include <dist_c10d/interop.h>
#include <mpi.h>

#include <cstdlib>
#include <set>

namespace {

using dist_c10d::Tensors;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(text.substr(0, length));
}

bool has_ended() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

/// Any other call of MPI's would end the process.
void check_has_not_ended() {
  if (has_ended()) throw dist_c10d::Unavailable("the program has called MPI_Finalize");
}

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

/// With no request, a call that has already ended.
class MpiWork final : public c10d::Work {
 public:
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (request == MPI_REQUEST_NULL) return true;
    check_has_not_ended();
    check(MPI_Wait(&request, &status_));
    return true;
  }
  int sourceRank() const override { return status_.MPI_SOURCE; }

  MPI_Request request = MPI_REQUEST_NULL;

 private:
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
    const Parts sent(input, input_splits);
    const Parts received(output, output_splits);
    return done(MPI_Alltoallv(data_of(input), sent.sizes.data(), sent.offsets.data(), MPI_BYTE,
                              data_of(output), received.sizes.data(), received.offsets.data(),
                              MPI_BYTE, comm()));
  }

  WorkPtr send(Tensors& tensors, int dst, int tag) override {
    auto work = c10::make_intrusive<MpiWork>();
    check(MPI_Isend(data_of(tensors[0]), bytes_in(tensors[0]), MPI_BYTE, dst, tag, comm(),
                    &work->request));
    return work;
  }

  WorkPtr recv(Tensors& tensors, int src, int tag) override {
    auto work = c10::make_intrusive<MpiWork>();
    check(MPI_Irecv(data_of(tensors[0]), bytes_in(tensors[0]), MPI_BYTE, src, tag, comm(),
                    &work->request));
    return work;
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, MPI_ANY_SOURCE, tag);
  }

 private:
  /// In bytes, for a flat tensor.
  struct Parts {
    Parts(const at::Tensor& tensor, const std::vector<int64_t>& splits) {
      int64_t offset = 0;
      for (const int64_t split : splits) {
        offsets.push_back(to_count(offset));
        sizes.push_back(to_count(split * tensor.element_size()));
        offset += sizes.back();
      }
    }
    std::vector<int> sizes;
    std::vector<int> offsets;
  };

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

void finalize(int exit_status, void* /*unused*/) {
  dist_c10d::embedding::prepare_for_exit();
  // MPI_Finalize waits for the others. After a failure, mpirun should end them instead.
  if (exit_status == 0 && !has_ended()) MPI_Finalize();
}

/// The program's own MPI comes before this library's, and the two families agree on no handle.
void check_is_our_mpi() {
  std::string version(size_t{1} << 16, '\0');  // They differ on its greatest length, too.
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  if (version.starts_with("Open MPI") == std::is_pointer_v<MPI_Comm>) return;
  throw dist_c10d::Unavailable(
      "the program's MPI is not the one that the mpi backend was built with");
}

void initialize() {
  check_is_our_mpi();
  int is_initialized = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&is_initialized);
  if (is_initialized != 0) {
    MPI_Query_thread(&level);
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
    on_exit(finalize, nullptr);
  }
  if (level != MPI_THREAD_MULTIPLE)
    throw dist_c10d::Unavailable("the mpi backend needs MPI_THREAD_MULTIPLE");
}

/// The members tell each other their MPI ranks through the store, so only they need to take part.
dist_c10d::TorchGroup create(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                             dist_c10d::Duration /*timeout*/) {
  static std::once_flag once;
  check_has_not_ended();
  std::call_once(once, initialize);
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  store->set(std::to_string(rank), std::to_string(own));
  std::vector<int> members(size);
  for (int member = 0; member < size; ++member)
    members[member] = std::stoi(store->get_to_str(std::to_string(member)));
  if (std::ssize(std::set(members.begin(), members.end())) != size) {
    throw dist_c10d::Unavailable(
        "the members are not one MPI job; start them with the mpirun of the MPI that dist_c10d was "
        "built with");
  }

  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_group(MPI_COMM_WORLD, &world));
  check(MPI_Group_incl(world, size, members.data(), &group));
  check(MPI_Comm_create_group(MPI_COMM_WORLD, group, /*tag=*/0, &comm));
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  return c10::make_intrusive<MpiBackend>(comm, rank, size);
}

[[maybe_unused]] const bool kRegistered = (dist_c10d::register_backend("mpi", create), true);

}  // namespace
