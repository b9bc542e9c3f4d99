#include "serving/order.h"

#include <ATen/core/jit_type.h>

#include <bit>

#include "base/wire.h"
#include "calls/call.h"

namespace dist_c10d {
namespace {

using c10::IValue;

/// The first broadcast has this size, and begins with that of the whole order.
constexpr size_t kHeadBytes = 512;
constexpr size_t kLargestCopiedTensor = 4096;

struct PackedValue {
  enum class Tag : uint8_t {
    None,
    Bool,
    Int,
    Double,
    String,
    Tensor,
    GpuTensor,
    List,
    Tuple,
    Dict
  };

  Tag tag = Tag::None;
  /// The value, or a tensor's dtype.
  int64_t number = 0;
  std::string bytes;
  std::vector<int64_t> sizes;
  /// A dictionary's keys and values take turns.
  std::vector<PackedValue> items;

  static void fields(auto& self, auto& visit) {
    visit(self.tag, self.number, self.bytes, self.sizes, self.items);
  }
};

struct Packed {
  Order::Kind kind{};
  std::string method;
  std::vector<PackedValue> arguments;

  static void fields(auto& self, auto& visit) { visit(self.kind, self.method, self.arguments); }
};

using Tag = PackedValue::Tag;

PackedValue pack_tensor(const at::Tensor& tensor, Tensors& large) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized() || !(tensor.is_cpu() || tensor.is_cuda())) {
    throw InvalidArgument("a shard set takes only dense tensors on the CPU or a GPU");
  }
  if (needs_gradient(tensor)) {
    throw InvalidArgument(
        "a shard set gives no gradients, and an argument requires one; detach it");
  }
  const bool is_dense = is_plain_cpu(*tensor.unsafeGetTensorImpl()) && tensor.is_contiguous();
  const at::Tensor dense = is_dense ? tensor : tensor.cpu().clone(at::MemoryFormat::Contiguous);
  PackedValue packed{.tag = tensor.is_cuda() ? Tag::GpuTensor : Tag::Tensor,
                     .number = static_cast<int64_t>(tensor.scalar_type()),
                     .sizes = tensor.sizes().vec()};
  if (dense.nbytes() > kLargestCopiedTensor) {
    large.push_back(dense);
  } else if (dense.nbytes() != 0) {
    packed.bytes.assign(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  return packed;
}

PackedValue pack(const IValue& value, Tensors& large) {
  if (value.isTensor()) return pack_tensor(value.toTensor(), large);
  if (value.isNone()) return {};
  if (value.isBool()) return {Tag::Bool, value.toBool()};
  if (value.isInt()) return {Tag::Int, value.toInt()};
  if (value.isDouble()) return {Tag::Double, std::bit_cast<int64_t>(value.toDouble())};
  if (value.isString()) return {.tag = Tag::String, .bytes = value.toStringRef()};
  PackedValue container{value.isList() ? Tag::List : value.isTuple() ? Tag::Tuple : Tag::Dict};
  if (value.isList() || value.isTuple()) {
    const auto items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (const IValue& item : items) container.items.push_back(pack(item, large));
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      container.items.push_back(pack(entry.key(), large));
      container.items.push_back(pack(entry.value(), large));
    }
  } else {
    throw InvalidArgument("a shard set cannot pass on an argument of type ",
                          value.type()->repr_str());
  }
  return container;
}

/// The container of this kind that a parameter takes, which may be optional or in a union.
template <class Container>
std::shared_ptr<Container> container_in(const c10::TypePtr& type) {
  if (!type->isUnionType()) return type->cast<Container>();
  for (const c10::TypePtr& choice : type->containedTypes()) {
    if (auto found = choice->cast<Container>()) return found;
  }
  return nullptr;
}

struct Unpacker {
  at::Tensor tensor(const PackedValue& packed) const {
    const at::Tensor dense =
        new_tensor(packed.sizes, static_cast<at::ScalarType>(packed.number), at::kCPU);
    if (dense.nbytes() > kLargestCopiedTensor) {
      broadcast(dense, 0, {.group = group});
    } else {
      packed.bytes.copy(static_cast<char*>(dense.mutable_data_ptr()), dense.nbytes());
    }
    return packed.tag == Tag::GpuTensor && gpu ? dense.to(*gpu) : dense;
  }

  IValue list(const PackedValue& packed, const c10::ListTypePtr& type) const {
    const c10::impl::GenericList list(type ? type->getElementType() : kAny);
    for (const PackedValue& item : packed.items) list.push_back(value(item, list.elementType()));
    return list;
  }

  IValue tuple(const PackedValue& packed, const c10::TupleTypePtr& type) const {
    std::vector<IValue> items;
    items.reserve(packed.items.size());
    for (const PackedValue& item : packed.items)
      items.push_back(value(item, type ? type->elements().at(items.size()) : kAny));
    return type && type->name() ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                                : c10::ivalue::Tuple::create(std::move(items));
  }

  IValue dict(const PackedValue& packed, const c10::DictTypePtr& type) const {
    const c10::impl::GenericDict dict(type ? type->getKeyType() : kAny,
                                      type ? type->getValueType() : kAny);
    for (size_t i = 0; i < packed.items.size(); i += 2) {
      IValue key = value(packed.items[i], dict.keyType());
      dict.insert(std::move(key), value(packed.items[i + 1], dict.valueType()));
    }
    return dict;
  }

  IValue value(const PackedValue& packed, const c10::TypePtr& type) const {
    switch (packed.tag) {
      case Tag::None: return {};
      case Tag::Bool: return packed.number != 0;
      case Tag::Int: return packed.number;
      case Tag::Double: return std::bit_cast<double>(packed.number);
      case Tag::String: return packed.bytes;
      case Tag::List: return list(packed, container_in<c10::ListType>(type));
      case Tag::Tuple: return tuple(packed, container_in<c10::TupleType>(type));
      case Tag::Dict: return dict(packed, container_in<c10::DictType>(type));
      default: return tensor(packed);
    }
  }

  static inline const c10::TypePtr kAny = c10::AnyType::get();
  const ProcessGroup& group;
  std::optional<c10::Device> gpu;
};

void broadcast_bytes(std::span<const char> bytes, const CallOptions& options) {
  if (bytes.empty()) return;
  broadcast(at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte), 0,
            options);
}

}  // namespace

PackedOrder::PackedOrder(const Order& order) {
  Packed packed{order.kind, order.method};
  for (const IValue& argument : order.arguments)
    packed.arguments.push_back(pack(argument, tensors_));
  bytes_ = encode(encode(packed));
  bytes_.resize(std::max(bytes_.size(), kHeadBytes));
}

void PackedOrder::send(const ProcessGroup& group, Duration timeout) const {
  const CallOptions options{.group = group, .timeout = timeout};
  broadcast_bytes(std::span(bytes_).first(kHeadBytes), options);
  broadcast_bytes(std::span(bytes_).subspan(kHeadBytes), options);
  for (const at::Tensor& tensor : tensors_) broadcast(tensor, 0, options);
}

Order receive_order(const ProcessGroup& group, const ModelInterface& interface,
                    std::optional<c10::Device> gpu) {
  std::string bytes(kHeadBytes, '\0');
  broadcast_bytes(bytes, {.group = group, .timeout = kForever});
  const auto size = decode<uint64_t>(std::string_view(bytes).substr(0, sizeof(uint64_t)));
  bytes.resize(std::max(sizeof(size) + size, kHeadBytes));
  broadcast_bytes(std::span(bytes).subspan(kHeadBytes), {.group = group});

  auto packed = decode<Packed>(std::string_view(bytes).substr(sizeof(size), size));
  Order order{packed.kind, std::move(packed.method)};
  const auto method = interface.methods.find(order.method);
  for (const PackedValue& argument : packed.arguments) {
    const c10::TypePtr& type = method == interface.methods.end()
                                   ? Unpacker::kAny
                                   : method->second.arguments().at(order.arguments.size()).type();
    order.arguments.push_back(Unpacker{group, gpu}.value(argument, type));
  }
  return order;
}

}  // namespace dist_c10d
