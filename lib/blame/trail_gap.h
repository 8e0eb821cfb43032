// Where blame by element can start in a partial trace, whose symptom lies beyond its tensors.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

struct TrailGap {
  // The last bad values from which the whole way back can be computed.
  std::vector<TrailStart> starts;
  // The first op that took them further, going by its recorded counts; kNone if there is no gap.
  int first_op = kNone;
  // An op in the gap that may multiply them by a zero that was meant to discard them.
  int possible_masked_product = kNone;
  // The earliest birth that the counts show and the tensors do not.
  std::optional<Event> omitted_birth;

  // An op in the gap that may have left out all that came from one of two births.
  struct Ambiguity {
    int op;
    Event first;
    Event second;
  };
  std::optional<Ambiguity> ambiguity;
};

// A start has no classes if the trace omits its value.
TrailGap find_trail_gap(Replay& replay, const std::vector<TrailStart>& starts);

// Whether the way back from the elements ends at a birth that the trace has the tensors for.
bool is_first_birth(const Replay& replay, const TrailGap& gap, const Event& event);

// The elements of the classes `wanted`, as far as the trace has them.
TrailStart start_at(Replay& replay, const View& view, Badness wanted);

}  // namespace nanhunt
