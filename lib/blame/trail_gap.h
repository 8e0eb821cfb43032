// The part of a partial trace's trail that has no tensors.
//
// Between the symptom and the ops that the trace kept, the trail is known only by each op's
// recorded counts of NaN and Inf. The walk by element starts where that gap ends.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

struct TrailGap {
  // The latest bad values whose whole trail can be computed.
  std::vector<TrailStart> starts;
  // The earliest op of the gap; kNone if there is no gap.
  int first_op = kNone;
  // An op in the gap that may multiply those values by a zero that was meant to discard them.
  int possible_masked_product = kNone;
  // The earliest birth in the gap.
  std::optional<Event> omitted_birth;

  // An op in the gap that drops some bad elements, so that either of two births may be harmless.
  struct Ambiguity {
    int op;
    Event first;
    Event second;
  };
  std::optional<Ambiguity> ambiguity;
};

// A start has no classes if the trace omits its value.
TrailGap find_trail_gap(Replay& replay, const std::vector<TrailStart>& starts);

// Whether no birth in the gap comes before the event, other than a run of the same call.
bool is_first_birth(const Replay& replay, const TrailGap& gap, const Event& event);

// Whether the event's leaf or op has NaN or Inf outside the excerpts that the trace holds.
bool has_bad_beyond_excerpt(Replay& replay, const Event& event);

// The elements of the classes `wanted`, as far as the trace has them.
TrailStart start_at(Replay& replay, const View& view, Badness wanted);

}  // namespace nanhunt
