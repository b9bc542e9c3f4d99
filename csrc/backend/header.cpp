#include "backend/header.h"

#include <ATen/core/functional.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr std::string_view kRefused = "refused ";
constexpr std::string_view kCalled = "called ";

std::vector<size_t> counts(const Blocks& blocks, c10::ScalarType dtype) {
  return c10::fmap(blocks,
                   [&](const Block& block) { return block.size() / c10::elementSize(dtype); });
}

std::string describe_sizes(const Collective& call) {
  const auto sends = counts(call.sends, call.dtype);
  const auto receives = counts(call.receives, call.dtype);
  const size_t most_sent = std::ranges::max(sends);
  const size_t most_received = std::ranges::max(receives);
  switch (call.primitive) {
    case Primitive::Broadcast:
    case Primitive::AllReduce:
    case Primitive::Reduce:
      return concat("of ", std::max(most_sent, most_received), " ", call.dtype, " elements");
    default:
      return concat("of ", call.dtype, ", sending [", join(sends), "] and expecting [",
                    join(receives), "] elements");
  }
}

std::vector<std::string> describe_tensors(const Collective& call) {
  std::vector<std::string> tensors;
  if (!call.label.empty()) tensors.emplace_back(call.label);
  std::vector<int64_t> extents;
  for (const int64_t value : call.shapes) {
    if (value >= 0) {
      extents.push_back(value);
    } else {
      const auto dtype = static_cast<c10::ScalarType>(~value);
      tensors.push_back(concat(dtype, "[", join(std::exchange(extents, {})), "]"));
    }
  }
  return tensors;
}

std::string describe_in_full(const Collective& call, const Members& members) {
  std::string text(call.name);
  if (call.primitive == Primitive::Refusal) return concat(kRefused, text);
  text = concat(call.shard_set == 0 ? "" : concat("with shard set ", call.shard_set, " "), kCalled,
                text);
  if (call.primitive == Primitive::Barrier) return text;
  if (is_reduction(call.primitive)) text += concat(" ", to_string(call.op));
  const int root = members[call.root].global_rank;
  if (call.primitive == Primitive::Broadcast || call.primitive == Primitive::Scatter) {
    text += concat(" from rank ", root);
  } else if (call.primitive == Primitive::Reduce || call.primitive == Primitive::Gather) {
    text += concat(" to rank ", root);
  }
  text += " " + describe_sizes(call);
  const auto tensors = describe_tensors(call);
  return tensors.empty() ? text : text + ", for " + join(tensors);
}

}  // namespace

std::string describe(const Collective& call, const Members& members) {
  std::string text = describe_in_full(call, members);
  if (text.size() > kDescriptionBytes) {
    text.replace(text.rfind(' ', kDescriptionBytes - 4) + 1, std::string::npos, "...");
  }
  text.resize(kDescriptionBytes);
  return text;
}

void throw_mismatch(std::string_view descriptions, const Members& members) {
  struct Camp {
    std::string_view description;
    std::vector<std::string> names;
  };
  std::vector<Camp> camps;
  for (size_t rank = 0; rank < members.size(); ++rank) {
    std::string_view text = descriptions.substr(rank * kDescriptionBytes, kDescriptionBytes);
    text = text.substr(0, text.find('\0'));
    auto camp = std::ranges::find(camps, text, &Camp::description);
    if (camp == camps.end()) camp = camps.insert(camp, {text});
    camp->names.push_back(members[rank].name());
  }
  std::vector<std::string> statements;
  statements.reserve(camps.size());
  std::set<std::string_view> shard_sets;
  for (auto& [description, names] : camps) {
    if (!description.starts_with(kRefused))
      shard_sets.insert(description.substr(0, description.find(kCalled)));
    constexpr size_t kMostNames = 4;
    if (const size_t count = names.size(); count > kMostNames + 1) {
      names.resize(kMostNames);
      names.back() += concat(" and ", count - kMostNames, " more");
    }
    statements.push_back(concat(join(names), " ", description));
  }
  if (shard_sets.size() > 1) {
    throw WrongShard("the ranks hold shards of different models or plans: ",
                     join(statements, "; "));
  }
  throw Mismatch("the ranks disagree: ", join(statements, "; "));
}

}  // namespace dist_c10d
