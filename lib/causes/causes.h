// Naming the cause of a fault or a spike. The table of causes is in causes.inc.
#pragma once

#include "causes/context.h"
#include "causes/spike_context.h"

namespace nanhunt {

enum class CauseId : uint8_t {
#define CAUSE(Id, ...) Id,
#define SPIKE_CAUSE(Id, ...) Id,
#include "causes/causes.inc"
  Unknown,
};

// What a cause blames. Other folders decide by this, and not by the cause's id.
enum class Culprit : uint8_t {
  Value,    // An element of the op's operands.
  Index,    // An index or label, whatever the other operands hold.
  Matrix,   // A whole matrix. Whether a library fails on it depends on its rounding.
  Formula,  // How the program is written; the values are legitimate.
  Leaf,     // NaN or Inf that no op of the step made.
  Run,      // Earlier steps, which mix all rows.
  Kernel,   // The op's implementation or the device. The replay does not share the fault.
  Unexplained
};

struct Cause {
  CauseId id;
  std::string_view name;                                  // In reports, and of its page.
  std::optional<Explanation> (*recognise)(RuleContext&);  // Null if it explains only spikes.
  Culprit culprit;
  std::optional<SpikeExplanation> (*recognise_spike)(SpikeContext&) = nullptr;

  bool blames(Culprit wanted) const { return culprit == wanted; }
  bool is_among(std::initializer_list<CauseId> ids) const;
};

std::span<const Cause> all_causes();
const Cause& info(CauseId id);
// The finding must have been given its cause by this table.
const Cause& cause_of(const Finding& finding);

// The cause's page in Markdown; empty if there is no such cause.
std::string_view page_of(std::string_view name);

struct Diagnosis {
  const Cause* cause = nullptr;
  Explanation explanation;

  // Writes all that it has to say into the finding.
  void state(Finding& finding) const;
};

// The first cause that fits.
Diagnosis name_cause(RuleContext& context);
// For a partial trace. `doubt` is a clause that says what it leaves open.
Diagnosis undecided(RuleContext& context, const std::string& doubt);

// Writes the first cause that fits into the finding, with its place and its proof.
void name_cause(SpikeContext& context, Finding& finding);

// These take no RuleContext, since no single replay shows them.
Diagnosis blame_device(const std::string& device, bool is_hardware);
// `bound` is the sum of the largest magnitudes that the ranks sent.
Diagnosis blame_sum_across_ranks(DType dtype, double bound);

}  // namespace nanhunt
