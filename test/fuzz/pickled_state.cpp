// A pickled state, here an item to a line, is refused or gives a handle that can be saved again.
#include "base/text.h"
#include "dist_c10d/process_group.h"
#include "fuzzer.h"

namespace dist_c10d::fuzz {
namespace {

auto parts(const ProcessGroup& handle) {
  return std::tuple(handle.name(), handle.expected_rank(), handle.expected_size(),
                    handle.is_inert());
}

}  // namespace

void check(std::string_view input) {
  std::vector<std::string> state;
  for (const std::string_view item : split(input, '\n')) state.emplace_back(item);
  if (input.empty()) state.clear();

  ProcessGroup handle;
  try {
    handle = ProcessGroup::from_state(state);
  } catch (const InvalidArgument&) {
    return;
  }
  const auto [name, rank, size, is_inert] = parts(handle);
  require(name == state.front(), "the name comes first");
  require(rank >= -1 && (size == -1 || (size > 0 && rank < size)), "some group can be as expected");
  require(parts(ProcessGroup::from_state(handle.state())) == parts(handle), "it survives pickling");
}

}  // namespace dist_c10d::fuzz
