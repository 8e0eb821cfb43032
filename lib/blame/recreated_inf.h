// Births are judged at op boundaries: log(sum(exp(-Inf))) inside one op only passes -Inf on.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

struct RecreatedInf {
  Mask results;  // The marks of the elements that come from -Inf alone.
  Mask sources;  // The same marks on those elements of the operand.
};

// For marked elements that the node at `slot` made from finite arguments.
std::optional<RecreatedInf> find_recreated_inf(BodyValues& values, int slot, int operand,
                                               const Mask& marks);

}  // namespace nanhunt
