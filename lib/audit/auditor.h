// Trying a healthy step with a few other values, to see whether it fails.
#pragma once

#include <set>

#include "audit/ranges.h"
#include "blame/structure.h"
#include "diagnose/fault.h"

namespace nanhunt {

// The what-if of a trap: other contents for some values of the step.
struct Perturbation {
  std::map<int, Tensor> buffers;  // By value.
  std::string description;        // As in "`x` is 0 at [0, 0]".

  void add(Perturbation other) { buffers.merge(other.buffers); }
};

// The healthy step, what is known about it, and the traps that were confirmed so far.
class Auditor {
 public:
  Auditor(Replay& replay, bool maps_bad_elements);

  Replay& base;
  const Trace& trace;
  const std::vector<Range> ranges;
  // By value: whether it is computed from the batch; and from the batch or the trained state.
  const std::vector<bool> from_batch;
  const std::vector<bool> varies;

  std::vector<Finding> findings;

  // The first run of each call that has a body and passes the test.
  std::vector<int> calls(const std::function<bool(int op)>& test) const;
  // The view and what it is computed from, the nearest first, up to `depth` ops back. It ends at
  // matrix products, whose results can be anything.
  std::vector<View> sources(const View& view, int depth) const;
  // The same for several views, ending at the ops that pass the test.
  std::vector<View> sources(const std::vector<View>& starts, int depth,
                            const std::function<bool(int op)>& is_end) const;
  // The finite constants in the ops that made these views.
  std::vector<double> constants_in(const std::vector<View>& views) const;
  // As in "`x`" or "the result of aten.mul (train.py:7)".
  std::string name_of(int value) const;
  std::string names_of(const Perturbation& perturbation) const;

  // The value, with `change` applied to the elements at `part` of its buffer.
  Perturbation perturbation(int value, const Layout& part,
                            const std::function<double(double)>& change) const;
  // The same, but `part` gets the first elements of `contents`.
  Perturbation perturbation(int value, const Layout& part, const Tensor& contents) const;

  // The step with the perturbation. It computes only what is read, so checking one op is cheap.
  Replay preview(const Perturbation& perturbation) const;

  // Replays the whole step with the perturbation. If it then fails, and bisect's own blame names
  // one of the causes, that becomes a finding. Gives the finding, or null.
  Finding* confirm(const Perturbation& perturbation, std::initializer_list<CauseId> causes);
  Finding* confirm(const Perturbation& perturbation,
                   const std::function<bool(const Fault&)>& is_expected);

  // Keeps one finding for each cause and line. Gives the one that is kept.
  Finding* add(Finding finding);

 private:
  bool maps_bad_elements_;
};

}  // namespace nanhunt
