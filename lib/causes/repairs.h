// Repairs that several causes offer. Each function adds those that apply, the best first.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

using Repairs = std::vector<Repair>;

// What users call the op: "sqrt" for "aten.sqrt".
std::string plain_name(const Trace& trace, int op);
// A small number that the type still holds, and whose reciprocal it holds too.
double epsilon_for(DType dtype);

// `what` names the operand, as in "the input of log". They apply to every run of the op's call.
void add_shift(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what);
void add_clamp(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
               double low, double high);

// Keeps the op's operand inside the domain of the primitive that it applies, away from the edge.
void add_domain_repairs(Repairs& repairs, Scene& scene, int op);

// Guards what leads into the op with the condition of the selections that discard its result.
void add_guards(Repairs& repairs, Scene& scene, int op, bool must_keep_loss);

// Runs more and more of the step in float32, starting with `ops`.
void add_widening(Repairs& repairs, const Scene& scene, const std::vector<int>& ops);

// For a constant of the scene's op that is too large for its type.
void add_smaller_constant(Repairs& repairs, const Scene& scene, double constant);

// Makes the deliberate infinities on the trail finite.
void add_finite_mask(Repairs& repairs, Scene& scene);

// Replaces the rows by a healthy one, in every input of the batch.
void add_row_replacement(Repairs& repairs, Replay& replay, const std::vector<int64_t>& rows);

}  // namespace nanhunt
