// Which elements a selection throws away.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

// For each value that the ops `readers` take as operand number `operand`: the positions of its
// buffer that lead only to elements which the ops `selections` discard. Both lists are sorted.
std::map<int, Mask> discarded_elements(Replay& replay, const std::vector<int>& selections,
                                       const std::vector<int>& readers, int operand);

}  // namespace nanhunt
