#pragma once

#include "backend/cpu/plan.h"
#include "base/member.h"

namespace dist_c10d {

/// Runs the steps of one collective at a time. It owns the check that members agree and the
/// arithmetic, so every transport gives the same bits and the same errors.
class Executor {
 public:
  Executor(Transport& transport, const Members& members, int rank);

  /// Posts the opening. `call` must last until `advance` has returned true, or thrown.
  void start(const Collective& call);
  /// Does what can be done now. True once the call has ended.
  bool advance();
  bool is_opening() const { return phase_ == Phase::Opening; }
  bool root_needed_gradient() const;

 private:
  enum class Phase : uint8_t {
    Opening,
    /// The members disagree, and tell each other what they called.
    Explaining,
    Explained,
    Running,
  };

  /// How far a pipeline has got. Each count is of steps, and is at most the one before it.
  struct Cursor {
    size_t begun = 0;
    size_t computed = 0;
    size_t ended = 0;
    /// Those under way, in a ring of the pipeline's `window`.
    std::vector<Step> steps = std::vector<Step>(1);
  };

  Step& opening() { return cursors_.front().steps.front(); }
  bool advance_phase();
  void start_explaining();
  [[noreturn]] void throw_explained();
  void start_pipelines(size_t longest);
  bool advance_pipelines();
  /// Returns whether there was a step to begin, and room for it.
  bool begin_step(const Pipeline& pipeline, Cursor& cursor);
  void advance_steps(const Pipeline& pipeline, Cursor& cursor);
  /// What lies between a step's two exchanges.
  void compute(Step& step);

  Transport& transport_;
  const Transport::Traits traits_;
  const Members& members_;
  const int rank_;

  std::optional<Task> task_;
  Phase phase_ = Phase::Running;

  // Reused from call to call, so that none allocates.
  std::vector<Header> headers_;
  std::vector<Pipeline> pipelines_;
  std::vector<Cursor> cursors_ = std::vector<Cursor>(1);
  std::vector<const std::byte*> operands_;
  std::string description_;
};

}  // namespace dist_c10d
