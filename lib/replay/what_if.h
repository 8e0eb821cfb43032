// Changes to a step, to be tried by replay.
#pragma once

#include <memory>
#include <unordered_map>

#include "graph/trace.h"

namespace nanhunt {

// An operand that an edit adds: fixed data, or else a view of an earlier value.
struct ExtraOperand {
  Tensor data;
  View view;
};

struct OpEdit {
  // Takes the op's operands and then the extra ones. Its float types may be wider than the op's.
  std::shared_ptr<const Body> body;
  std::vector<ExtraOperand> extras;
};

struct WhatIf {
  std::unordered_map<int, OpEdit> ops;
  std::unordered_map<int, Tensor> leaves;  // Whole buffers, by value.
};

}  // namespace nanhunt
