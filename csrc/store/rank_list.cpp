#include "store/rank_list.h"

#include "base/process.h"
#include "base/wire.h"

namespace dist_c10d {
namespace {

struct Version {
  /// Tells this process's change from an equal one of another's.
  uint64_t nonce = random_id();
  std::vector<int> ranks;

  static void fields(auto& self, auto& visit) { visit(self.nonce, self.ranks); }
};

}  // namespace

std::vector<int> amend_rank_list(const SignedStore& store, const std::string& name,
                                 const std::function<void(std::vector<int>&)>& amend) {
  for (std::optional<std::string> seen;;) {
    while (!seen) seen = store.compare_set(name, "", encode(Version()));
    const std::vector<int> before = decode<Version>(*seen).ranks;
    Version next{.ranks = before};
    amend(next.ranks);
    if (next.ranks != before) {
      seen = store.compare_set(name, *seen, encode(next));
      if (seen != encode(next)) continue;
    }
    return next.ranks;
  }
}

}  // namespace dist_c10d
