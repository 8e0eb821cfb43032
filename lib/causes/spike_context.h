// What the rule of a spike's cause gets to look at, and what it returns.
#pragma once

#include "causes/context.h"
#include "spike/attention_growth.h"
#include "spike/outliers.h"
#include "spike/updates.h"

namespace nanhunt {

// The step, with what several rules ask about it. Each answer is worked out once.
class SpikeContext : public SpikeStep {
 public:
  using SpikeStep::SpikeStep;

  // The causes that could be neither shown nor ruled out, with the reasons.
  std::vector<std::string> limits;
  void leave_open(std::string_view cause, const std::string& reason);

  // These are empty unless why_unusable() is. They throw Unavailable.
  const std::optional<Outliers>& outliers();
  const std::optional<GrownAttention>& grown_attention();
  // If so, bursts of gradients and large updates are its effects, and no causes of their own.
  bool is_harmed_by_attention();
  const std::vector<Update>& updates();
  Updates updates_with(const std::function<bool(const Update&)>& test);
  // The loss with the last update of every parameter taken back.
  const LineSearch& taken_back();

  // The op that makes the first parameter's next version, or kNone.
  int update_op() const;

  // As in "with X, the loss is 0.4 on replay", or the reason why that is not known.
  std::string on_replay(const std::string& with, const Measured& measured) const;

 private:
  std::optional<std::optional<Outliers>> outliers_;
  std::optional<std::optional<GrownAttention>> attention_;
  std::optional<std::vector<Update>> updates_;
  std::optional<LineSearch> taken_back_;
};

struct SpikeExplanation {
  Explanation explanation;
  int op = kNone;
  std::optional<Samples> samples{};
  Proof confirmed{};  // Whether the what-if in the first note takes the spike away.
  std::optional<Fix> stopgap{};

  // Writes what Diagnosis::state() does not.
  void state(const Trace& trace, Finding& finding) const;
};

// As in "the last update" and "4 times the last update".
std::string last_updates(double multiple);
// To three digits, for figures that come from a sample.
std::string roughly(double value);

}  // namespace nanhunt
