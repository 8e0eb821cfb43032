// Whether a step failed, and how.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

struct Symptom {
  int raised_op = kNone;
  // If no op raised: the bad outputs of the first role that has any (loss, gradient, state, other),
  // and any state that holds NaN and is not written by the step.
  std::vector<const Output*> outputs;
  std::vector<const Input*> inputs;
};

// From the replay if it has run, else from the recorded counts.
std::optional<Symptom> find_symptom(Replay& replay);

// The bad elements to walk back from; none for an op that raised.
std::vector<TrailStart> starts_of(Replay& replay, const Symptom& symptom);

// For an op that raised: the nearest float operand with the classes `wanted`, looking back through
// bools and integers.
std::vector<TrailStart> bad_behind(Replay& replay, int op, Badness wanted);

// The earliest NaN that decided a branch on the way to the op: in the test of a loop, or in a test
// within the library file that the op comes from.
std::vector<TrailStart> nan_in_control_flow(Replay& replay, int op);

// As in "reaches 12 of 14 gradients; the loss is still finite (0.8312)".
std::string describe(Replay& replay, const Symptom& symptom);

// The loss, if the step has a single number for one and it can be had.
std::optional<double> loss_of(Replay& replay);

}  // namespace nanhunt
