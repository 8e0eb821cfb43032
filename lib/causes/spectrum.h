// What the causes about matrices share.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// For each matrix of a batch, its eigenvalues or its singular values, ascending, in float64.
std::vector<std::vector<double>> spectra_of(Backend& backend, const Tensor& matrices,
                                            Primitive decomposition);

// Marks these matrices of the batch at `place`, so that a report gives their rows.
Event event_at_matrices(const RuleContext& context, const Place& place,
                        const std::vector<int64_t>& chosen);

// The operand that a decomposition's node reads, perhaps made symmetric first; or kNone.
int matrix_operand(const Body& body, const Node& node);

// The first node of the op that passes the test, or kNone.
int find_slot(const Body* body, const NodeTest& test);

}  // namespace nanhunt
