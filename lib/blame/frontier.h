// Where blame by element can start in a partial trace, whose symptom lies beyond its tensors.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

struct Frontier {
  // The last bad values from which the whole way back can be computed.
  std::vector<Start> starts;
  // The first op that took them further, going by its recorded counts; kNone if there is no gap.
  int gap = kNone;
  // An op in the gap that may multiply them by a zero that was meant to discard them.
  int possible_meeting = kNone;
  // The earliest birth that the counts show and the tensors do not.
  std::optional<Event> hidden_birth;

  // An op in the gap that may have left out all that came from one of two births.
  struct Choice {
    int op;
    Event first;
    Event second;
  };
  std::optional<Choice> choice;
};

// A start has no classes if the trace omits its value.
Frontier find_frontier(Replay& replay, const std::vector<Start>& starts);

// Whether the way back from the elements ends at a birth that the trace has the tensors for.
bool is_first_birth(const Replay& replay, const Frontier& frontier, const Event& event);

// The elements of the classes `wanted`, as far as the trace has them.
Start start_at(Replay& replay, const View& view, Badness wanted);

}  // namespace nanhunt
