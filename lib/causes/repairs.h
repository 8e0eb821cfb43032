// The repairs that causes offer. Each function adds those that apply, the best first. A repair
// applies to every run of the op's call, as a change to the source does.
#pragma once

#include "causes/context.h"

namespace nanhunt {

using Repairs = std::vector<Repair>;

// What users call the op: "sqrt" for "aten.sqrt".
std::string plain_name(const Trace& trace, int op);
// What a user can change: the call and its line, or the module where that is not the user's code.
std::string call_named(const Trace& trace, int op);
// A small number that the type still holds, and whose reciprocal it holds too.
double epsilon_for(DType dtype);

// The repairs in the order in which to try them: those with a patch before those without.
std::vector<const Repair*> in_order_of_trial(const Repairs& repairs);

// Changes to one operand. `what` names it, as in "the input of log".
void add_shift(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what);
void add_clamp(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
               double low, double high);
// Adds `amount` to a matrix's diagonal; if `rising`, times 1, 2, 3, ...
void add_to_diagonal(Repairs& repairs, const Trace& trace, int op, int operand, double amount,
                     bool rising);
// Keeps the op's operand inside the domain of the primitive that it applies, away from the edge.
void add_domain_repairs(Repairs& repairs, RuleContext& context, int op);

// Guards what leads into the op with the condition of the selections that discard its result.
void add_guards(Repairs& repairs, RuleContext& context, int op, bool must_keep_loss);

// Puts log_softmax, softplus or the like in place of a formula that the op is part of.
void add_stable_forms(Repairs& repairs, const Trace& trace, int op);

// Adds an epsilon to a divisor that the op computes inside, as a norm layer does.
void add_inner_shift(Repairs& repairs, const RuleContext& context, size_t arg);
// Adds an epsilon under the root of a norm or a standard deviation.
void add_inner_epsilon(Repairs& repairs, const Trace& trace, int op);
// Makes a count that the op computes inside at least 1, as in a mean.
void add_count_of_one(Repairs& repairs, const RuleContext& context);

// Runs more and more of the step in float32, starting with `ops`.
void add_widening(Repairs& repairs, const RuleContext& context, const std::vector<int>& ops);

// Shrinks a constant of the op that is too large for its type.
void add_smaller_constant(Repairs& repairs, const RuleContext& context, double constant);
// Enlarges a constant of the op that rounds to 0 in the type.
void add_larger_epsilon(Repairs& repairs, const Trace& trace, int op, double epsilon, DType dtype);
// Makes the deliberate infinities on the trail finite.
void add_finite_mask(Repairs& repairs, RuleContext& context);

// Replaces the rows by a healthy one, in every input of the batch.
void add_row_replacement(Repairs& repairs, Replay& replay, const std::vector<int64_t>& rows);

}  // namespace nanhunt
