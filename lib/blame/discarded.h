// Which elements a selection throws away.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

// For each value that `readers` take as their operand `operand`: the positions of its buffer that
// they read only for results which `selections` discard. Both lists are in order.
std::map<int, Mask> discarded_elements(Replay& replay, const std::vector<int>& selections,
                                       const std::vector<int>& readers, int operand);

}  // namespace nanhunt
