// Making a smaller trace from some ops and elements of a step.
#pragma once

#include <set>

#include "graph/body_cut.h"
#include "reduce/relocation.h"
#include "replay/body_values.h"

namespace nanhunt {

// What the smaller trace is to end in.
struct Ending {
  std::vector<std::pair<Output, Box>> outputs{};  // The first is the symptom, unless an op raises.
  std::optional<Raised> raised{};
  std::vector<std::pair<int, Box>> raising_slots{};  // What is left of that op's body.
};

struct CutPlan {
  // What the others computed becomes an input. Ops that the ending does not need go too.
  std::set<int> ops;
  Ending ending;
  // The pins and recorded counts, which hold only for the real values.
  bool keeps_recording = true;
  ContractionWindow window{};
  int flattened = kNone;  // A leaf that is to repeat just one of its elements.
  std::vector<EarlierStep> history{};
};

struct Cut {
  Trace trace;
  std::vector<int> old_ops;  // For each op, its number before the cut.
  bool hides_nan = false;    // An op that was left out made NaN, which is now an input.
};

class Cutter {
 public:
  explicit Cutter(Replay& replay) : replay_(replay) {}

  // Throws Error or Unavailable where the plan cannot be carried out.
  Cut cut(const CutPlan& plan);

  Replay& replay() const { return replay_; }
  // As Replay::buffer(), which may have to recompute half the step each time.
  const Tensor& buffer(int value);

 private:
  Replay& replay_;
  std::map<int, Tensor> buffers_;
};

}  // namespace nanhunt
