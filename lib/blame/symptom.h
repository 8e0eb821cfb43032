// Whether a step failed, and how.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

struct Symptom {
  int raised_op = kNone;
  // Otherwise the bad outputs of the role that counts first, or NaN in state that has no output.
  std::vector<const Output*> outputs;
  std::vector<const Input*> inputs;
};

// From the replay if it has run, else from the recorded counts.
std::optional<Symptom> find_symptom(Replay& replay);

// The bad elements to walk back from. For an op that raised, the NaN in its operands.
std::vector<TrailStart> starts_of(Replay& replay, const Symptom& symptom);

// For an op that tests a flag or a number: the floats behind it that hold these classes.
std::vector<TrailStart> bad_behind(Replay& replay, int op, Badness wanted);

// The earliest NaN that steered the way to the op: one that a loop tests, or the op's own library
// file.
std::vector<TrailStart> nan_in_control_flow(Replay& replay, int op);

// As in "reaches 12 of 14 gradients; the loss is still finite (0.8312)".
std::string describe(Replay& replay, const Symptom& symptom);

// The loss, if the step has a single number for one and it can be had.
std::optional<double> loss_of(Replay& replay);

}  // namespace nanhunt
