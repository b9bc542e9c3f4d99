#include "bench/turns.h"

#include <fstream>
#include <map>
#include <utility>

#include "bench/measure.h"

namespace dist_c10d::bench {
namespace {

/// One call of one size, in the forms that have been asked for so far.
class Cell {
 public:
  Cell(const Contender& contender, int collective, int64_t bytes)
      : contender_(contender),
        job_(Collective(collective), bytes, contender.element_size, contender.rank,
             contender.ranks) {}

  /// 0 if the contender has no such form.
  double seconds_per_call(Form form, bool touches, double seconds_per_batch) {
    const auto [entry, is_new] = trials_.try_emplace(form);
    std::optional<Trial>& trial = entry->second;
    if (is_new) trial = contender_.prepare(job_, form);
    if (!trial) return 0;
    if (is_new && trial->read && count_wrong(contender_, job_, *trial) != 0)
      throw std::runtime_error(std::string(job_.name()) + " gave wrong values");
    const Timer& timer =
        timers_.try_emplace({form, touches}, contender_, job_, *trial, touches, seconds_per_batch)
            .first->second;
    timer.warm_up();
    return timer.seconds_per_call();
  }

 private:
  const Contender& contender_;
  const Case job_;
  std::map<Form, std::optional<Trial>> trials_;
  std::map<std::pair<Form, bool>, Timer> timers_;
};

}  // namespace

void take_turns(const Contender& contender, const std::filesystem::path& folder,
                double seconds_per_batch) {
  std::ifstream requests(folder / std::to_string(contender.rank));
  std::ofstream answers;
  if (contender.rank == 0) answers.open(folder / "answers");
  std::optional<Cell> cell;
  std::pair<int, int64_t> asked;
  std::pair<int, int64_t> current;
  for (int form = 0, touches = 0; requests >> asked.first >> asked.second >> form >> touches;) {
    if (std::exchange(current, asked) != asked) cell.emplace(contender, asked.first, asked.second);
    answers << 1e6 * cell->seconds_per_call(Form(form), touches != 0, seconds_per_batch) << '\n'
            << std::flush;
  }
}

}  // namespace dist_c10d::bench
