#include <ATen/ATen.h>

#include <algorithm>

#include "calls/call.h"
#include "frontend/init.h"

namespace dist_c10d {

at::Tensor gather_pairs(int64_t first, int64_t second, const ProcessGroup& handle,
                        const char* purpose) {
  const auto group = Frontend::current().get(handle);
  const at::Tensor own = at::tensor({first, second}, at::kLong).to(group->control_device());
  const at::Tensor all = own.new_empty({group->size(), 2});
  all_gather_into_tensor(all, own, {.group = handle});
  return group->read_on_cpu(all, purpose);
}

ProcessGroup ProcessGroup::split(int64_t color, int64_t key,
                                 const std::optional<std::string>& name) const {
  if (inert_) return inert(name.value_or(name_));
  const auto group = Frontend::current().get(*this);
  const at::Tensor all = gather_pairs(color, key, *this, "split");
  if (color < 0) return inert(name.value_or(name_ + ".split"));

  const auto choices = all.accessor<int64_t, 2>();
  std::vector<int> members = all_ranks(group->size());
  std::erase_if(members, [&](int member) { return choices[member][0] != color; });
  std::ranges::stable_sort(members, {}, [&](int member) { return choices[member][1]; });
  for (int& member : members) member = group->global_rank(member);
  return create_subgroup(*group, members, {.name = name});
}

}  // namespace dist_c10d
