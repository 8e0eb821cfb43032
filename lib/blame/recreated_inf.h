// Births are judged at op boundaries: log(sum(exp(-Inf))) inside one op only passes -Inf on.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

struct RecreatedInf {
  Mask results;  // The marks of the elements that come from -Inf alone.
  Mask sources;  // The same marks on those elements of the operand.
};

// `marks` are on bad elements that the node at `slot` made from finite arguments. Gives those that
// come only from -Inf in the op's operand number `operand`.
std::optional<RecreatedInf> find_recreated_inf(BodyValues& values, int slot, int operand,
                                               const Mask& marks);

}  // namespace nanhunt
