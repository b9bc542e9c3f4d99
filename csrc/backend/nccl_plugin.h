// The interface of libdist_c10d_nccl.so, which is loaded on demand so that the library runs where
// CUDA is missing.
#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "dist_c10d/types.h"

namespace dist_c10d {

/// The members of one communicator.
struct Team {
  /// The same on each of them, and unlike that of the group's other teams.
  std::string name;
  int rank;
  std::vector<int> global_ranks;
  /// For what cannot run on the current stream. Its device is the communicator's.
  c10::Stream stream;
  bool high_priority_stream;
};

struct NcclSettings : Team {
  c10::intrusive_ptr<c10d::Store> store;
};

/// What NCCL offers for a communicator, and libtorch does not pass on.
struct NcclControls {
  /// The text of its asynchronous error, or an empty one.
  std::function<std::string()> error;
  /// Ends the calls that are inside it, and frees nothing. NCCL has it from 2.28.
  std::function<void()> revoke;
};

struct NcclConnection {
  c10::intrusive_ptr<c10d::Backend> backend;
  NcclControls controls;
};

struct NcclPlugin {
  /// Why NCCL cannot run, or an empty string. It leaves CUDA uninitialised.
  std::string (*probe)();
  /// The same text in two processes on a host if NCCL would refuse their devices as one. Empty if
  /// it lets members share a GPU.
  std::string (*identify)(c10::Device device);
  /// Blocks until every member has called it. Nothing can end that wait.
  NcclConnection (*connect)(const NcclSettings& settings);

  // As in streams.h.
  c10::Stream (*new_stream)(c10::Device device, bool high_priority);
  uint64_t (*capture_id)(const c10::Stream& stream);
  bool (*is_reached)(const c10::Event& event);

  /// A byte of host memory that GPUs can write, at first 0. It is never freed, since a graph may
  /// outlive its group.
  uint8_t* (*new_flag)(c10::Device device);
  void (*set_flag)(const c10::Stream& stream, uint8_t* flag, uint8_t value);
};

inline constexpr const char* kNcclPluginSymbol = "dist_c10d_nccl_plugin";

}  // namespace dist_c10d
