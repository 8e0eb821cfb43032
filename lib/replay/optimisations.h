// What-ifs that do to the ops of a compiled region what compilers do.
#pragma once

#include "replay/replay.h"

namespace nanhunt {

enum class OptimisationKind : uint8_t {
  DropRounding,        // A narrow float is read as it was in float32.
  RecomputeUnrounded,  // The same, by the backward pass alone.
  FuseMultiplyAdd,
  RecomputeFused,  // A later reader gets a sum whose product was fused, and the first does not.
  Regroup,         // a / b / c, a / (b / c), and a sum or a product with two constants.
  Reciprocal,      // A division by a constant or a square root becomes a product.
  KeepRounding,    // An op that rounds only its result rounds a step on the way too.
};

// A slot of an op's body.
struct OpSlot {
  int op = kNone;
  int slot = kNone;
};

// A change to one node, which is most often to how it reads one argument.
struct Optimisation {
  OptimisationKind kind = OptimisationKind::DropRounding;
  OpSlot reader;
  int arg = 0;
  OpSlot source;  // The node that computes the argument; else the reader itself.
  int moved = 0;  // For Regroup, the argument of the source that joins the reader's other one.
  Tensor data{};  // For RecomputeFused, whose reader is an input of the body.
};

// Each set is one way in which a compiler may treat all the chosen ops, in the order of the ops.
// None is empty. The chosen ops lie in regions, and have bodies and results.
std::vector<std::vector<Optimisation>> optimisations_of(Replay& base, const std::vector<int>& ops);

// They must come from one set.
WhatIf optimised(const Trace& trace, const std::vector<Optimisation>& optimisations);

}  // namespace nanhunt
