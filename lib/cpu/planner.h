// From a body to a plan: drops unused nodes, fuses chains of element primitives, turns views into
// strides, and lets results be written straight into their destinations.
#pragma once

#include "cpu/plan.h"
#include "graph/body.h"

namespace nanhunt::cpu {

Plan make_plan(const Body& body, std::span<const Tensor> operands,
               std::span<const Tensor> destinations);

}  // namespace nanhunt::cpu
