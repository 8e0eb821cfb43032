// Walking back by the recorded counts alone: op by op rather than by element, with no replay.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

// A value with NaN or Inf on the way to a symptom.
struct RecordedValue {
  Counts counts;               // NaN is left out if only its infinities are on the trail.
  std::vector<int> sources;    // The values that its NaN or Inf may have come from.
  std::optional<Event> event;  // If it was born here. The event has no slot and no marks.
};

// The bad values that `starts` come from. Empty if there are none, or a count is missing.
std::map<int, RecordedValue> recorded_trail(Replay& replay, const std::vector<int>& starts);

// The earliest event on the way to the outputs that were bad when recorded.
std::optional<Event> recorded_birth(Replay& replay, const std::vector<const Output*>& outputs);

// Of the whole buffer, whether or not the trace omits it. Throws Unavailable.
Counts counts_of_leaf(Replay& replay, int leaf);

}  // namespace nanhunt
