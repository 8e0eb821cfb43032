// A log, root, quotient or exponential in the forward pass, and the checks of whether a
// perturbation makes it fail.
#pragma once

#include "audit/auditor.h"

namespace nanhunt {

class RiskyNode {
 public:
  RiskyNode(Auditor& owner, const Place& at);

  Auditor& auditor;
  const Trace& trace;
  const Place place;
  const Node& node;

  // What the argument is computed from, the nearest first. Only what depends on the batch is
  // listed, and nothing beyond a trained layer.
  std::vector<View> sources;
  // The results of the trained layers at which `sources` ends.
  std::vector<View> layers;
  // The nodes between `sources` and the argument.
  std::vector<Place> nodes_behind;

  const Node& node_at(const Place& earlier) const {
    return trace.body(earlier.op)->node(earlier.slot);
  }
  bool has_node_behind(const std::function<bool(const Node&)>& test) const;
  // Whether the argument's range has a point at which the value or the slope is not finite.
  bool can_reach_singular_point() const;

  // Whether the op has more such points in the preview than in the recorded step. It needs no whole
  // replay.
  bool is_hit(Replay& preview);
  // How many whole replays triggers() may still use.
  void allow_replays(int64_t count) { replays_left_ = count; }
  // Whether the perturbation makes the step fail at this op. If so, it adds a finding.
  bool triggers(const Perturbation& perturbation);
  // If nothing else triggered: accepts a perturbation whose NaN or Inf reached the symptom only
  // through a zero mask.
  void settle_for_masked();

 private:
  bool confirm(const Perturbation& perturbation, bool even_if_masked);

  std::optional<int64_t> recorded_slopes_;
  std::optional<Perturbation> masked_;
  int64_t replays_left_ = 0;
};

}  // namespace nanhunt
