// Molecular dynamics in an MPI program, with the potential that model.py saves:
//
//   mpirun -n 4 simulate_openmpi FILE [STEPS [PARTITIONS]]
//
// Each rank owns a slab of space, which may be empty. The job's ranks are dealt out to PARTITIONS
// separate simulations. Whenever it rebuilds its lists, a simulation prints a line: its number, the
// energy, and each atom's position and force.
#include <ATen/ATen.h>
#include <dist_c10d/load.h>
#include <dist_c10d/mpi.h>
#include <dist_c10d/package.h>
#include <dist_c10d/setup.h>

#include <iomanip>
#include <iostream>

namespace {

using at::Tensor;
using dist_c10d::Tensors;
using Model = std::function<Tensors(const Tensors&)>;

constexpr double kReach = 2;  // The potential's cutoff, and a skin for what moves between rebuilds.
constexpr double kLength = 10;
constexpr double kTimeStep = 0.002;
constexpr int kStepsPerRebuild = 20;

Model load(const std::string& path) {
  if (path.ends_with(".pt2"))
    return std::bind_front(&dist_c10d::Package::run, dist_c10d::load_package(path));
  return [module = dist_c10d::load(path)](const Tensors& inputs) mutable {
    const auto outputs = module.forward({inputs.begin(), inputs.end()}).toTuple();
    return Tensors{outputs->elements()[0].toTensor(), outputs->elements()[1].toTensor()};
  };
}

/// A jittered lattice of 6 by 2 by 2 atoms, which leaves the last quarter of the length empty.
Tensor first_positions(int seed) {
  at::manual_seed(seed);
  const Tensor sites = at::cartesian_prod({at::arange(6), at::arange(2), at::arange(2)});
  return sites.to(at::kDouble) * 1.1 + 0.5 + 0.1 * at::rand(sites.sizes(), at::kDouble);
}

struct Lists {
  Tensor own;
  /// The model's arguments after the positions.
  Tensors arguments;
};

Tensor indices_of(const Tensor& mask) { return mask.nonzero().flatten(); }

/// A real code would use cells, and would not hold every atom on every rank.
Lists build_lists(const Tensor& positions, int rank, int size) {
  const Tensor owners = (positions.select(1, 0) * (size / kLength)).floor().clamp(0, size - 1);
  const Tensor near = (at::cdist(positions, positions) < kReach).fill_diagonal_(false);
  const Tensor own = indices_of(owners == rank);
  const Tensor near_own = near.index({own});

  Tensors known = {own};
  Tensors sent;
  std::vector<int64_t> counts;
  for (int other = 0; other < size; ++other) {
    const Tensor theirs = owners.eq(other).logical_and(owners.ne(rank));
    known.push_back(indices_of(near_own.any(0).logical_and(theirs)));
    sent.push_back(indices_of(near_own.logical_and(theirs).any(1)));
    counts.push_back(sent.back().numel());
  }
  const Tensors pairs =
      near_own.index_select(1, at::cat(known)).nonzero().t().contiguous().unbind();
  return {own, {at::cat(sent), at::tensor(counts), pairs[0].clone(), pairs[1].clone()}};
}

/// Every atom's row, from its owner.
Tensor share(const Tensor& rows, const Tensor& own, int64_t atoms, MPI_Comm comm) {
  Tensor all = at::zeros({atoms, 3}, at::kDouble).index_copy(0, own, rows);
  MPI_Allreduce(MPI_IN_PLACE, all.data_ptr(), static_cast<int>(all.numel()), MPI_DOUBLE, MPI_SUM,
                comm);
  return all;
}

void print(int partition, const Tensor& energy, const Tensor& positions, const Tensor& forces) {
  std::ostringstream line;
  line << partition << std::setprecision(17);
  for (const Tensor& value :
       at::cat({energy.view(1), at::cat({positions, forces}, 1).flatten()}).unbind())
    line << ' ' << value.item<double>();
  std::cout << line.str() + '\n' << std::flush;
}

void simulate(const std::string& path, int steps, int partition, MPI_Comm comm) {
  const auto world = dist_c10d::init_from_mpi(comm);
  const Model model = load(path);
  Tensor positions = first_positions(partition);
  Tensor velocities = at::zeros_like(positions);
  const int64_t atoms = positions.size(0);

  for (int step = 0; step < steps; step += kStepsPerRebuild) {
    const auto [own, arguments] = build_lists(positions, world.rank(), world.size());
    Tensors inputs = arguments;
    const Tensor x = positions.index({own});
    const Tensor v = velocities.index({own});
    inputs.insert(inputs.begin(), x);
    Tensors energy_and_forces;
    for (int i = 0; i < kStepsPerRebuild; ++i) {
      x.add_(v, kTimeStep);
      energy_and_forces = model(inputs);
      v.add_(energy_and_forces[1], kTimeStep);
    }
    positions = share(x, own, atoms, comm);
    velocities = share(v, own, atoms, comm);
    const Tensor forces = share(energy_and_forces[1], own, atoms, comm);
    if (world.rank() == 0) print(partition, energy_and_forces[0], positions, forces);
  }
  dist_c10d::destroy_process_group();
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const int steps = argc > 2 ? std::stoi(argv[2]) : 300;
  const int partitions = argc > 3 ? std::stoi(argv[3]) : 1;
  TORCH_CHECK(argc > 1 && partitions > 0, "usage: simulate FILE [STEPS [PARTITIONS]]");
  int rank = -1;
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % partitions, rank, &comm);
  simulate(argv[1], steps, rank % partitions, comm);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << dist_c10d::message_of(error) << '\n';
  MPI_Abort(MPI_COMM_WORLD, 1);
}
