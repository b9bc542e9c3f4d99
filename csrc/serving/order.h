// What the leader asks of every rank, and how that reaches them.
#pragma once

#include "dist_c10d/process_group.h"
#include "dist_c10d/sharded.h"

namespace dist_c10d {

struct Order {
  enum class Kind : uint8_t { Run, Reset, Stop };

  Kind kind = Kind::Run;
  std::string method;
  std::vector<c10::IValue> arguments;
};

/// An order as it travels. A small one is a single broadcast.
class PackedOrder {
 public:
  /// Throws `InvalidArgument` for an argument that cannot travel.
  explicit PackedOrder(const Order& order);
  void send(const ProcessGroup& group, Duration timeout = kDefaultTimeout) const;

 private:
  std::string bytes_;
  /// Those that are too large to be copied into the bytes.
  Tensors tensors_;
};

/// Waits for it for as long as it takes. The interface gives containers their types, and what was
/// on a GPU goes to `gpu`.
Order receive_order(const ProcessGroup& group, const ModelInterface& interface,
                    std::optional<c10::Device> gpu);

}  // namespace dist_c10d
