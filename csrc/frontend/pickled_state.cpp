// A handle's pickled state. Users' files hold it, so every form here must stay readable:
//   [name]
//   [name, "v1", item...]    where an item is "rank=N", "size=N" or "inert"
//   [name, "v2", item...]    where it may also be "shard_set=N"
//   [name, "v3", item...]    where it may also be "members=N,N,..."
#include <span>
#include <utility>

#include "base/text.h"
#include "dist_c10d/process_group.h"

namespace dist_c10d {
namespace {

constexpr int64_t kFormatVersion = 3;
constexpr std::string_view kMembers = "members=";

std::optional<int64_t> number_after(std::string_view prefix, std::string_view item) {
  return item.starts_with(prefix) ? parse_integer(item.substr(prefix.size())) : std::nullopt;
}

}  // namespace

std::vector<std::string> ProcessGroup::state() const {
  // The oldest format that can hold it, which the most releases read.
  std::vector<std::string> state = {name_, members_ ? "v3" : shard_set_ != 0 ? "v2" : "v1"};
  if (expected_rank_ >= 0) state.push_back(concat("rank=", expected_rank_));
  if (expected_size_ >= 0) state.push_back(concat("size=", expected_size_));
  if (shard_set_ != 0) state.push_back(concat("shard_set=", shard_set_));
  if (members_) state.push_back(concat(kMembers, join(*members_, ",")));
  if (inert_) state.emplace_back("inert");
  if (state.size() == 2) state.pop_back();
  return state;
}

ProcessGroup ProcessGroup::from_state(const std::vector<std::string>& state) {
  if (state.empty()) throw InvalidArgument("a pickled group has no name");
  const std::string& name = state[0];
  const auto malformed = [&](const std::string& item) {
    return InvalidArgument("the pickled group ", quote(name), " holds ", quote(item),
                           ", which means nothing");
  };
  if (state.size() == 1) return name;

  const auto format = number_after("v", state[1]);
  if (!format || *format < 1) throw malformed(state[1]);
  check_format("the group " + quote(name), *format, kFormatVersion);
  int64_t rank = -1;
  int64_t size = -1;
  int64_t shard_set = 0;
  std::vector<int> members;
  bool is_inert = false;
  for (const std::string& item : std::span(state).subspan(2)) {
    if (const auto saved_rank = number_after("rank=", item)) {
      rank = *saved_rank;
    } else if (const auto saved_size = number_after("size=", item)) {
      size = *saved_size;
    } else if (const auto saved_set = number_after("shard_set=", item); saved_set && *format > 1) {
      shard_set = *saved_set;
    } else if (item.starts_with(kMembers) && *format > 2) {
      for (const std::string_view word :
           dist_c10d::split(std::string_view(item).substr(kMembers.size()), ',')) {
        const auto member = parse_integer(word);
        if (!member || !std::in_range<int>(*member)) throw malformed(item);
        members.push_back(static_cast<int>(*member));
      }
    } else if (item == "inert") {
      is_inert = true;
    } else {
      throw malformed(item);
    }
  }
  if (is_inert) return inert(name);
  const ProcessGroup handle(name, rank, size, shard_set);
  return members.empty() ? handle : handle.with_members(std::move(members));
}

}  // namespace dist_c10d
