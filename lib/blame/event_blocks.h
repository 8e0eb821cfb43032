// Joins what the trail finds in the blocks of one large op into one entry for each node.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

// The list runs from the latest entry to the earliest. Its order and its entries come out as if the
// op had been visited whole.
void add_entry(Replay& replay, std::vector<Event>& list, Event entry);
void add_entry(Replay& replay, std::vector<MaskedProduct>& list, MaskedProduct entry);

}  // namespace nanhunt
